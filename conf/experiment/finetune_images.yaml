# @package _global_
# Pretrained ResNet152 on your own class folders. docs/images.md has a measured result.
defaults:
  - override /task: image_classification
  - override /optimizer: adamw

task:
  label_smoothing: 0.1
  class_weights: false
model:
  pretrained: true
  freeze_backbone: false
data:
  root: ${required:data.root}
  global_batch_size: 32
optimizer:
  lr: ${if:${model.freeze_backbone},3e-3,1e-3}
trainer:
  max_epochs: 5
