# @package _global_
# Writes profile/rank<N>.json in the run directory.
callbacks:
  profile:
    _target_: samestep.callbacks.profile.Profile
    skip: 4 # steps before the trace
    steps: 3
trainer:
  max_steps: 8
  limit_val_batches: 0
  limit_test_batches: 0
  enable_checkpointing: false
