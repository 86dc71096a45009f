name: linear
warmup: 0.1
