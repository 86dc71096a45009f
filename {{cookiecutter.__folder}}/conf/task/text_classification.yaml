# @package _global_
defaults:
  - override /sampler: bucketed
  - override /scheduler: linear

task:
  _target_: {{ cookiecutter.package_name }}.text_classification.task.TextClassifier
  problem: multiclass # or multilabel, or regression
  threshold: 0.5
  label_smoothing: 0.0
  class_weights: false # true: every class weighs the same in the training loss
  auroc: true # beyond 16.8 million samples x classes, it takes a second pass over the split

model:
  name: distilbert/distilbert-base-uncased # a Hugging Face id or folder
  pretrained: true
  head_width: null # the width of a hidden layer in the head; see model.py
  options: {} # replaces fields of the model's Hugging Face config
  lora: false # train small adapters and the head, and nothing else
  lora_options: {r: 16, lora_alpha: 32, lora_dropout: 0.05, target_modules: all-linear} # peft's LoraConfig

data:
  max_length: auto # the model's limit, up to 4,096 tokens
  num_workers: 0 # padding token ids is quicker than handing them between processes

checkpoint:
  monitor: ${choose:${task.problem},{multilabel:val/f1_micro,regression:val/mae},val/accuracy}
