name: SGD # a class of torch.optim; the other keys are its arguments
lr: ${if:${model.pretrained},0.005,0.02}
weight_decay: 1e-4 # never applied to norms and biases
momentum: 0.9
nesterov: false
