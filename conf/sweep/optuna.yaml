# Searches for the best checkpoint.monitor. A key that the command line sets is not searched.
trials: 20
random_trials: 5
parallel: 1
seed: 0
space: # low, high and log; or a list of choices
  optimizer:
    lr: {low: 1e-5, high: 1e-1, log: true}
    weight_decay: [0.0, 1e-4, 1e-2]
