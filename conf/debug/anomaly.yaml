# @package _global_
# Names the operation that first gives NaN. Slow.
trainer:
  detect_anomaly: true
  log_every_n_steps: 1
