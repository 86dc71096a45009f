# @package _global_
defaults:
  - override /sampler: random # Sorting by length would change which texts are each other's negatives.
  - override /scheduler: linear

task:
  _target_: samestep.tasks.embedding.Embedding
  scale: 20.0
  query_prompt: null # the model's own
  document_prompt: null
  predict_as: document

model:
  name: sentence-transformers/all-MiniLM-L6-v2
  pretrained: true
  options: {}
  lora: false
  lora_options: {r: 16, lora_alpha: 32, lora_dropout: 0.05, target_modules: all-linear}

data:
  global_batch_size: 64
  micro_batch_tokens: 8192 # on a CPU too, because every micro-batch after a rank's first is encoded twice
  max_length: auto # the model's max_seq_length, or else its limit, up to 4,096 tokens
  anchor_column: anchor
  positive_column: positive
  negative_column: null
  num_workers: 0 # padding token ids is quicker than handing them between processes

trainer:
  gradient_clip_val: 1.0

checkpoint:
  monitor: val/mrr
