name: SGD
lr: ${if:${any:model.pretrained,model.weights},0.005,0.02}
weight_decay: 1e-4
momentum: 0.9
nesterov: false
