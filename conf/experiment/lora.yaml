# @package _global_
# LoRA on a decoder, with your own chats or prompt/completion pairs. docs/language-models.md has a measured result.
defaults:
  - override /task: causal_lm
  - override /scheduler: cosine

model:
  lora: true
data:
  micro_batch_size: 8
optimizer:
  lr: 5e-4
  weight_decay: 0.0
