seed: 0
run_dir: /tmp/samestep-samples/samples/stopped/frozen_stop
ckpt_path: null
init_from: null
trust_checkpoint: false
split: val
input: null
output: null
resume:
  allow: []
task:
  _target_: samestep.tasks.causal_lm.CausalLM
  format: auto
  max_new_tokens: 6
model:
  name: models/base
  pretrained: true
  ema_decay: null
  options: {}
  lora: true
  lora_options:
    r: 2
    lora_alpha: 32
    lora_dropout: 0.05
    target_modules: all-linear
data:
  global_batch_size: 12
  micro_batch_size: null
  micro_batch_tokens: 512
  eval_batch_size: 12
  drop_last: false
  val_fraction: 0.1
  split_seed: 0
  num_workers: 0
  persistent_workers: true
  image_size: 224
  augment: none
  random_erasing: 0.0
  image_column: null
  skip_bad_images: false
  cache_limit: null
  shard_streams: auto
  shard_window: auto
  max_length: 512
  text_column: text
  text_pair_column: null
  root: /tmp/samestep-samples/samples/data/chats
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
  messages_column: messages
  prompt_column: prompt
  completion_column: completion
sampler:
  pool: 50
optimizer:
  name: AdamW
  lr: 0.01
  weight_decay: 0.01
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
scheduler:
  name: linear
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
  gradient_clip_val: 1.0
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
callbacks:
  stop:
    _target_: probes.Fault
    action: SIGTERM
    step: 3
checkpoint:
  every_n_steps: null
  every_n_minutes: 30.0
  background: true
  trainable_only: true
  monitor: val/loss
  mode: min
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
  layout: global batch 12 on 1 rank, cut to 512 tokens at a time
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
    train: 29 samples with digest 814893fc1cd0
    train_content: null
    val: 9 samples with digest 72614dc4a02d
    test: null
    pretrained: 47ca008d987a
    layout: 1 x 1 on cpu at 512 tokens
    mode: auto
  changes: []
  micro_batches: 1
  threads: 1
