name: linear
warmup: 0.1 # a share of the run, or from 1 up a number of steps
