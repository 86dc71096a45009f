name: AdamW
lr: ${if:${any:model.pretrained,model.weights},${if:${oc.select:model.lora,false},3e-4,5e-5},1e-3}
weight_decay: 0.01
betas: [0.9, 0.999]
eps: 1e-8
