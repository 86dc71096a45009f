name: cosine
warmup: 0.1
