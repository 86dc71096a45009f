# @package _global_
defaults:
  - override /optimizer: sgd

task:
  _target_: {{ cookiecutter.package_name }}.image_classification.task.ImageClassifier
  problem: multiclass # or multilabel, or regression
  threshold: 0.5
  label_smoothing: 0.0
  class_weights: false # true: every class weighs the same in the training loss
  mixup: 0.0 # alpha. With cutmix too, each micro-batch draws one of them
  cutmix: 0.0
  auroc: true # beyond 16.8 million samples x classes, it takes a second pass over the split

# ${if:${data.root},A,B} is A on your own data, and B on the built-in digits.
model:
  name: resnet152 # a torchvision classifier, or timm/<name>
  pretrained: ${if:${any:model._target_,model.weights},false,${if:${data.root},true,false}}
  freeze_backbone: false # train only the head
  head_width: null # the width of a hidden layer in the head; see model.py
  options: {} # passed to the model's constructor

data:
  global_batch_size: 64
  image_size: ${if:${data.root},224,32}
  augment: ${if:${data.root},basic,none}

trainer:
  max_epochs: ${if:${data.root},10,4}
  benchmark: ${if:${trainer.deterministic},false,true} # only with trainer.deterministic=false: cuDNN times its kernels

checkpoint:
  monitor: ${choose:${task.problem},{multilabel:val/f1_micro,regression:val/mae},val/accuracy}
