# @package _global_
# A text classifier on your own table: python train.py experiment=finetune_text data.root=reviews
defaults:
  - override /task: text_classification

trainer:
  gradient_clip_val: 1.0
