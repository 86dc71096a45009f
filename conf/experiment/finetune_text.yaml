# @package _global_
# Finetunes a text classifier, DistilBERT by default, on your own table. The accuracy in samestep's docs/texts.md was
# measured with a two-layer BERT, on TREC.
defaults:
  - override /task: text_classification

trainer:
  max_epochs: 2
  gradient_clip_val: 1.0
