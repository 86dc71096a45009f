name: constant
warmup: 0 # a share of the run, or from 1 up a number of steps
