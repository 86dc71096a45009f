# @package _global_
defaults:
  - override /optimizer: sgd

task:
  _target_: samestep.tasks.image_classification.ImageClassification
  problem: multiclass # or multilabel, or regression
  threshold: 0.5
  label_smoothing: 0.0
  class_weights: false
  mixup: 0.0
  cutmix: 0.0
  auroc: true

# ${if:${data.root},A,B} is A on your own data, and B on the built-in digits.
model:
  name: resnet152
  pretrained: ${if:${any:model._target_,model.weights},false,${if:${data.root},true,false}}
  freeze_backbone: false
  options: {}

data:
  global_batch_size: 64
  image_size: ${if:${data.root},224,32}
  augment: ${if:${data.root},basic,none}

trainer:
  max_epochs: ${if:${data.root},10,4}
  benchmark: ${if:${trainer.deterministic},false,true} # only with trainer.deterministic=false: cuDNN times its kernels

checkpoint:
  monitor: ${choose:${task.problem},{multilabel:val/f1_micro,regression:val/mae},val/accuracy}
