name: step
warmup: 0
every_n_epochs: 30
factor: 0.1
