# @package _global_
# Trains ResNet152 on ImageNet with four nodes of four GPUs, following torchvision's recipe for IMAGENET1K_V2.
# We have not reproduced its accuracy, and samestep's docs/reference/models.md lists what differs.
defaults:
  - override /task: image_classification
  - override /scheduler: cosine

task:
  auroc: false
  label_smoothing: 0.1
  mixup: 0.2
  cutmix: 1.0
model:
  pretrained: false
  ema_decay: 0.999966 # torchvision's rate for this batch and length, spread over single steps
data:
  root: ${required:data.root}
  global_batch_size: 1024
  micro_batch_size: 64
  augment: strong
  random_erasing: 0.1
optimizer:
  lr: 0.5
  weight_decay: 2e-5
scheduler:
  warmup: 0.0083334 # 5 of 600 epochs
trainer:
  num_nodes: 4
  devices: 4
  max_epochs: 600
  precision: bf16-mixed
  log_every_n_steps: 100
