# Searches for the best checkpoint.monitor. A key that the command line sets is not searched.
trials: 20 # in all: a rerun in the same directory makes up the rest
random_trials: 5 # before the search starts to learn from results
parallel: 1 # trials submitted at once under cluster=slurm
seed: 0
space: # low, high and log; or a list of choices
  optimizer:
    lr: {low: 1e-5, high: 1e-1, log: true}
    weight_decay: [0.0, 1e-4, 1e-2]
