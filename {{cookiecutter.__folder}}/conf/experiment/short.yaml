# @package _global_
# An experiment is a named set of settings: python train.py experiment=short
defaults:
  - override /scheduler: constant
  - override /callbacks: early_stopping

trainer:
  max_steps: 20
  val_check_interval: 10
