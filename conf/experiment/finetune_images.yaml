# @package _global_
# Finetunes a pretrained ResNet152 on your own class folders. It has not been run with that model: the accuracies in
# samestep's docs/images.md were measured with timm's ResNet18 and ResNet50, on Fashion-MNIST at 64 px.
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
