seed: 0
run_dir: /tmp/samestep-samples/samples/stopped/vit
ckpt_path: null
init_from: null
trust_checkpoint: false
split: val
input: null
output: null
resume:
  allow: []
task:
  _target_: samestep.tasks.image_classification.ImageClassification
  problem: multiclass
  threshold: 0.5
  label_smoothing: 0.0
  class_weights: false
  mixup: 0.0
  cutmix: 0.0
  auroc: true
model:
  name: timm/test_vit
  pretrained: false
  ema_decay: null
  freeze_backbone: false
  options:
    img_size: 32
    embed_dim: 8
    depth: 1
data:
  global_batch_size: 12
  micro_batch_size: null
  micro_batch_tokens: null
  eval_batch_size: 12
  drop_last: false
  val_fraction: 0.2
  split_seed: 0
  num_workers: auto
  persistent_workers: true
  image_size: 32
  augment: basic
  random_erasing: 0.0
  image_column: null
  skip_bad_images: false
  cache_limit: null
  shard_streams: auto
  shard_window: auto
  max_length: 256
  text_column: text
  text_pair_column: null
  root: /tmp/samestep-samples/samples/data/photos
  cache_dir: null
  encoding: null
  separator: null
  quoted: null
  label_column: label
  label_separator: null
  header: true
  train_files: null
  val_files: null
  test_files: null
sampler:
  pool: 0
optimizer:
  name: AdamW
  lr: 0.001
  weight_decay: 0.5
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
scheduler:
  name: cosine
  warmup: 0.1
strategy:
  name: auto
  activation_checkpointing: false
  compile: false
  bucket_cap_mb: 25.0
  gather_in_bf16: true
  compression: null
trainer:
  max_time: null
  enable_checkpointing: true
  enable_progress_bar: true
  enable_model_summary: false
  num_sanity_val_steps: 0
  detect_anomaly: false
  profiler: null
  precision: 64-true
  tf32: null
  gradient_clip_val: null
  gradient_clip_algorithm: norm
  deterministic: false
  sync_batchnorm: false
  log_every_n_steps: 1
  max_epochs: 2
  max_steps: -1
  min_epochs: null
  min_steps: null
  check_val_every_n_epoch: 1
  val_check_interval: 1.0
  limit_train_batches: 1.0
  limit_val_batches: 1.0
  limit_test_batches: 1.0
  accelerator: auto
  devices: auto
  num_nodes: auto
  accumulate_grad_batches: 1
  threads: null
  benchmark: true
callbacks:
  stop:
    _target_: probes.Fault
    action: SIGTERM
    step: 3
checkpoint:
  every_n_steps: null
  every_n_minutes: 30.0
  background: true
  trainable_only: false
  monitor: val/accuracy
  mode: max
logger:
  name: none
monitor:
  enabled: true
  grad_norm_every_n_steps: 25
watchdog:
  timeout: 600.0
  collective_timeout: 1800.0
  replica_check_every_n_steps: 500
shard:
  size: null
  workers: auto
predict:
  top_k: null
  probabilities: false
  embeddings: false
  columns: []
  excel: false
export:
  merge: true
preview:
  rows: null
sweep: {}
cluster: {}
about:
  format: 1
  layout: global batch 12 = 1 rank x 1 x 12
  samestep: 0.2.0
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
  inputs:
    train: 33 samples with digest 772e5ae31699
    train_content: fd2510d7ec66
    val: 6 samples with digest c7b1a529b3dc
    test: null
    layout: 1 x 1 on cpu
    mode: auto
  changes: []
  micro_batches: 1
  threads: 1
