# @package _global_
# An ordinary LightningModule on an ordinary LightningDataModule: see docs/guides/lightning.md.
defaults:
  - override /scheduler: constant # The module's own scheduler, if any, sets the rates.

task:
  _target_: samestep.tasks.lightning.LightningTask

model:
  _target_: null # the LightningModule
  options: {} # its arguments

data:
  _target_: null # the LightningDataModule. null: the module's own loaders
  options: {}
  global_batch_size: null # null: that of train_dataloader
