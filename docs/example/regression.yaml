# @package _global_
task:
  _target_: regression.Regression
  columns: [] # of your table under data.root: the inputs, then the target

model:
  width: 64

trainer:
  max_epochs: 20

checkpoint:
  monitor: val/mae
