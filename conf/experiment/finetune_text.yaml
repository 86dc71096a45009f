# @package _global_
# Finetunes a text classifier, DistilBERT by default, on your own table.
# samestep's docs/reference/benchmarks.md has its accuracy with a two-layer BERT.
defaults:
  - override /task: text_classification

trainer:
  max_epochs: 2
  gradient_clip_val: 1.0
