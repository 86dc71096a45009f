# @package _global_
defaults:
  - override /sampler: bucketed
  - override /scheduler: linear

task:
  _target_: samestep.tasks.token_classification.TokenClassification
  label_smoothing: 0.0

model:
  name: distilbert/distilbert-base-uncased
  pretrained: true
  options: {}
  lora: false
  lora_options: {r: 16, lora_alpha: 32, lora_dropout: 0.05, target_modules: all-linear}

data:
  text_column: tokens # in a CoNLL file, the first column
  label_column: ner_tags # in a CoNLL file, the last
  num_workers: 0 # padding token ids is quicker than handing them between processes

checkpoint:
  monitor: val/entity_f1
