# @package _global_
# A text classifier on your own table. docs/texts.md has a measured result.
defaults:
  - override /task: text_classification

trainer:
  max_epochs: 2
  gradient_clip_val: 1.0
