hydra:
  run:
    dir: .
  sweep:
    dir: sweeps/folds
    subdir: .
  launcher:
    _target_: hydra._internal.core_plugins.basic_launcher.BasicLauncher
  sweeper:
    _target_: hydra._internal.core_plugins.basic_sweeper.BasicSweeper
    max_batch_size: null
    params: null
  help:
    app_name: ${hydra.job.name}
    header: '${hydra.help.app_name} is powered by Hydra.

      '
    footer: 'Powered by Hydra (https://hydra.cc)

      Use --hydra-help to view Hydra specific help

      '
    template: '${hydra.help.header}

      == Configuration groups ==

      Compose your configuration from those groups (group=option)


      $APP_CONFIG_GROUPS


      == Config ==

      Override anything in the config (foo.bar=value)


      $CONFIG


      ${hydra.help.footer}

      '
  hydra_help:
    template: 'Hydra (${hydra.runtime.version})

      See https://hydra.cc for more info.


      == Flags ==

      $FLAGS_HELP


      == Configuration groups ==

      Compose your configuration from those groups (For example, append hydra/job_logging=disabled
      to command line)


      $HYDRA_CONFIG_GROUPS


      Use ''--cfg hydra'' to Show the Hydra config.

      '
    hydra_help: ???
  hydra_logging:
    version: 1
    root: null
    disable_existing_loggers: false
  job_logging:
    version: 1
    root: null
    disable_existing_loggers: false
  env: {}
  mode: MULTIRUN
  searchpath: []
  callbacks: {}
  output_subdir: null
  overrides:
    hydra:
    - hydra.sweep.dir='sweeps/folds'
    - hydra.mode=MULTIRUN
    task:
    - ++trainer.precision=64-true
    - ++trainer.log_every_n_steps=1
    - logger=none
    - data.global_batch_size=12
    - ++trainer.max_epochs=1
    - task=text_classification
    - model.name='models/bert'
    - optimizer.lr=0.03
    - data.root='data/patients'
    - ++data.group_column='patient'
    - ++data.folds=2
    - ++data.fold=0,1
    - ++predict.columns=[patient]
  job:
    name: compose
    chdir: false
    override_dirname: ++data.fold=0,1,++data.folds=2,++data.group_column='patient',++predict.columns=[patient],++trainer.log_every_n_steps=1,++trainer.max_epochs=1,++trainer.precision=64-true,data.global_batch_size=12,data.root='data/patients',logger=none,model.name='models/bert',optimizer.lr=0.03,task=text_classification
    id: ???
    num: ???
    config_name: config
    env_set: {}
    env_copy: []
    config:
      override_dirname:
        kv_sep: '='
        item_sep: ','
        exclude_keys: []
  runtime:
    version: 1.3.8
    version_base: '1.3'
    cwd: /tmp/samestep-samples/samples
    config_sources:
    - path: hydra.conf
      schema: pkg
      provider: hydra
    - path: /tmp/samestep-samples/code/conf
      schema: file
      provider: main
    - path: ''
      schema: structured
      provider: schema
    output_dir: ???
    choices:
      debug: null
      experiment: null
      local: default
      task: text_classification
      cluster: local
      sweep: none
      callbacks: none
      logger: none
      strategy: auto
      sampler: bucketed
      scheduler: linear
      optimizer: adamw
      hydra/env: default
      hydra/callbacks: null
      hydra/job_logging: none
      hydra/hydra_logging: none
      hydra/hydra_help: default
      hydra/help: default
      hydra/sweeper: basic
      hydra/launcher: basic
      hydra/output: default
  verbose: false
seed: 0
run_dir: null
ckpt_path: null
init_from: null
trust_checkpoint: false
split: val
input: null
output: null
resume:
  allow: []
task:
  _target_: samestep.tasks.text_classification.TextClassification
  problem: multiclass
  threshold: 0.5
  label_smoothing: 0.0
  class_weights: false
  auroc: true
model:
  name: models/bert
  pretrained: true
  ema_decay: null
  options: {}
  lora: false
  lora_options:
    r: 16
    lora_alpha: 32
    lora_dropout: 0.05
    target_modules: all-linear
data:
  global_batch_size: 12
  micro_batch_size: null
  micro_batch_tokens: null
  eval_batch_size: null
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
  max_length: 256
  text_column: text
  text_pair_column: null
  root: data/patients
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
  group_column: patient
  folds: 2
sampler:
  pool: 50
optimizer:
  name: AdamW
  lr: 0.03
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
  gradient_clip_val: null
  gradient_clip_algorithm: norm
  deterministic: false
  sync_batchnorm: false
  log_every_n_steps: 1
  max_epochs: 1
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
callbacks: {}
checkpoint:
  every_n_steps: null
  every_n_minutes: 30.0
  background: true
  trainable_only: false
  monitor: ${choose:${task.problem},{multilabel:val/f1_micro,regression:val/mae},val/accuracy}
  mode: auto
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
  columns:
  - patient
  excel: false
export:
  merge: true
preview:
  rows: null
sweep: {}
cluster: {}
