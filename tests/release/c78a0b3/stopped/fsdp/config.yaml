seed: 0
run_dir: /tmp/samestep-samples/samples/stopped/fsdp
ckpt_path: null
init_from: null
split: val
input: null
output: null
model:
  name: timm/test_resnet
  pretrained: false
  ema_decay: null
  freeze_backbone: false
  options:
    drop_rate: 0.3
    channels:
    - 4
    - 4
    - 4
    - 8
    stem_width: 4
data:
  root: /tmp/samestep-samples/samples/data/shards
  global_batch_size: 12
  micro_batch_size: null
  eval_batch_size: 6
  drop_last: false
  val_fraction: 0.1
  split_seed: 0
  num_workers: auto
  persistent_workers: true
  image_size: 48
  augment: basic
  random_erasing: 0.0
  max_length: 256
  text_column: text
  text_pair_column: null
  image_column: null
  label_column: label
  encoding: null
  separator: null
  quoted: null
  skip_bad_images: false
  cache_dir: null
  cache_limit: null
  shard_streams: 2
  shard_window: 2
shard:
  size: null
  workers: auto
strategy:
  activation_checkpointing: false
  compile: false
  bucket_cap_mb: 25
  compression: null
  name: fsdp
trainer:
  accelerator: auto
  devices: 2
  num_nodes: auto
  precision: 64-true
  accumulate_grad_batches: 1
  max_epochs: 2
  max_steps: -1
  gradient_clip_val: null
  gradient_clip_algorithm: norm
  log_every_n_steps: 1
  check_val_every_n_epoch: 1
  val_check_interval: 1.0
  limit_train_batches: 1.0
  limit_val_batches: 1.0
  deterministic: false
  sync_batchnorm: false
  enable_checkpointing: true
  enable_progress_bar: true
  benchmark: true
checkpoint:
  every_n_steps: null
  every_n_minutes: 30
  monitor: val/accuracy
  mode: max
monitor:
  enabled: true
  grad_norm_every_n_steps: 25
watchdog:
  timeout: 600
  collective_timeout: 1800
  replica_check_every_n_steps: 500
optimizer:
  name: AdamW
  lr: 0.001
  weight_decay: 0.01
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
scheduler:
  name: cosine
  warmup: 0.1
sampler:
  pool: 0
logger:
  name: tensorboard
callbacks:
  stop:
    _target_: probes.Fault
    action: SIGTERM
    step: 3
sweep: {}
cluster: {}
task:
  _target_: samestep.tasks.image_classification.ImageClassification
  label_smoothing: 0.0
  class_weights: false
  mixup: 0.0
  cutmix: 0.0
  auroc: true
about:
  format: 1
  layout: global batch 12 = 2 ranks x 1 x 6
  samestep: 0.1.0
  commit: null
  python: 3.11.7
  libraries:
    torch: 2.14.1
    lightning: 2.6.6
    torchmetrics: 1.9.0
    torchvision: 0.29.1
    transformers: 5.27.1
    peft: 0.22.0
    hydra-core: 1.3.8
    numpy: 2.4.6
    pillow: 13.0.0
