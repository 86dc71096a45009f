# @package _global_
defaults:
  - override /sampler: bucketed
  - override /scheduler: linear

task:
  _target_: samestep.tasks.text_classification.TextClassification
  problem: multiclass # or multilabel, or regression
  threshold: 0.5
  label_smoothing: 0.0
  class_weights: false
  auroc: true

model:
  name: distilbert/distilbert-base-uncased
  pretrained: true
  options: {}
  lora: false
  lora_options: {r: 16, lora_alpha: 32, lora_dropout: 0.05, target_modules: all-linear}

data:
  max_length: auto # the model's limit, up to 4,096 tokens
  num_workers: 0 # padding token ids is quicker than handing them between processes

checkpoint:
  monitor: ${choose:${task.problem},{multilabel:val/f1_micro,regression:val/mae},val/accuracy}
