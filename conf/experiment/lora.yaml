# @package _global_
# Finetunes a decoder with LoRA, on your own chats or prompt/completion pairs.
# samestep's docs/reference/benchmarks.md has its perplexity on a small set.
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
