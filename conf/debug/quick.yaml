# @package _global_
# Two steps and a short validation, with nothing in the way of a breakpoint.
data:
  num_workers: 0
trainer:
  max_steps: 2
  limit_val_batches: 2
  log_every_n_steps: 1
  enable_progress_bar: false
watchdog:
  timeout: null
