name: step
warmup: 0 # a share of the run, or from 1 up a number of steps
every_n_epochs: 30
factor: 0.1
