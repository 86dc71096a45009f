# @package _global_
defaults:
  - override /sampler: bucketed
  - override /scheduler: linear

task:
  _target_: samestep.tasks.text_classification.TextClassification
  label_smoothing: 0.0
  auroc: true # keeps every validation score: samples x classes x 8 bytes

model:
  name: distilbert/distilbert-base-uncased # a Hugging Face id or folder
  pretrained: true
  options: {} # replaces fields of the model's Hugging Face config

data:
  num_workers: 0 # padding token ids is quicker than handing them between processes

checkpoint:
  monitor: val/accuracy
