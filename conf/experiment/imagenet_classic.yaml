# @package _global_
# Trains ResNet152 on ImageNet with four nodes of four GPUs, following torchvision's recipe for IMAGENET1K_V1.
# We have not reproduced its accuracy, and samestep's docs/reference/models.md lists what differs.
defaults:
  - override /task: image_classification
  - override /scheduler: step

task:
  auroc: false
model:
  pretrained: false
data:
  root: ${required:data.root}
  global_batch_size: 256
  micro_batch_size: 16
optimizer:
  lr: 0.1
  weight_decay: 1e-4
scheduler:
  every_n_epochs: 30
  factor: 0.1
trainer:
  num_nodes: 4
  devices: 4
  max_epochs: 90
  precision: bf16-mixed
  log_every_n_steps: 100
