# @package _global_
defaults:
  - override /sampler: bucketed
  - override /scheduler: linear

task:
  _target_: samestep.tasks.causal_lm.CausalLM
  format: auto
  max_new_tokens: 128

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  pretrained: true
  options: {}
  lora: false
  lora_options: {r: 16, lora_alpha: 32, lora_dropout: 0.05, target_modules: all-linear}

data:
  global_batch_size: 16
  micro_batch_tokens: auto
  max_length: auto # the model's limit, up to 4,096 tokens
  messages_column: messages
  prompt_column: prompt
  completion_column: completion
  num_workers: 0 # padding token ids is quicker than handing them between processes

trainer:
  max_epochs: 1
  gradient_clip_val: 1.0
