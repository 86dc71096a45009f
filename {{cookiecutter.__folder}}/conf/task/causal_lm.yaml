# @package _global_
defaults:
  - override /sampler: bucketed
  - override /scheduler: linear

task:
  _target_: {{ cookiecutter.package_name }}.causal_lm.task.LanguageModel
  format: auto # chat, pairs or text. auto: the first whose columns the table has
  max_new_tokens: 128 # for `predict`

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct # a Hugging Face id or folder
  pretrained: true
  freeze_embeddings: false # see model.py
  options: {} # replaces fields of the model's Hugging Face config
  lora: false # train small adapters, and nothing else
  lora_options: {r: 16, lora_alpha: 32, lora_dropout: 0.05, target_modules: all-linear} # peft's LoraConfig

data:
  global_batch_size: 16
  micro_batch_tokens: auto # the most tokens at a time: lower it to fit memory, and the global batch stays the same
  max_length: auto # the model's limit, up to 4,096 tokens
  messages_column: messages
  prompt_column: prompt
  completion_column: completion
  num_workers: 0 # padding token ids is quicker than handing them between processes

trainer:
  max_epochs: 1
  gradient_clip_val: 1.0
