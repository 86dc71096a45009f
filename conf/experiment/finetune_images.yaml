# @package _global_
# Finetunes a pretrained ResNet152 on your own class folders. It has not been run with that model, but
# samestep's docs/reference/benchmarks.md has accuracies with smaller ones.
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
