hydra:
  run:
    dir: .
  sweep:
    dir: sweep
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
    - hydra.sweep.dir='sweep'
    - hydra.mode=MULTIRUN
    task:
    - ++trainer.precision=64-true
    - ++trainer.log_every_n_steps=1
    - task=regression
    - model.width=8
    - ++trainer.max_epochs=1
    - logger=none
    - optimizer.lr=1e-2,1e-3
  job:
    name: compose
    chdir: false
    override_dirname: ++trainer.log_every_n_steps=1,++trainer.max_epochs=1,++trainer.precision=64-true,logger=none,model.width=8,optimizer.lr=1e-2,1e-3,task=regression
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
      task: regression
      cluster: local
      sweep: none
      callbacks: none
      logger: none
      strategy: auto
      sampler: random
      scheduler: cosine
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
split: val
input: null
output: null
model:
  name: null
  pretrained: false
  ema_decay: null
  width: 8
data:
  root: null
  global_batch_size: 32
  micro_batch_size: null
  eval_batch_size: null
  drop_last: false
  val_fraction: 0.1
  split_seed: 0
  num_workers: auto
  persistent_workers: true
  image_size: 224
  augment: none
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
  shard_streams: auto
  shard_window: auto
shard:
  size: null
  workers: auto
strategy:
  activation_checkpointing: false
  compile: false
  bucket_cap_mb: 25
  compression: null
  name: auto
trainer:
  accelerator: auto
  devices: auto
  num_nodes: auto
  precision: 64-true
  accumulate_grad_batches: 1
  max_epochs: 1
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
checkpoint:
  every_n_steps: null
  every_n_minutes: 30
  monitor: val/mae
  mode: auto
monitor:
  enabled: true
  grad_norm_every_n_steps: 25
watchdog:
  timeout: 600
  collective_timeout: 1800
  replica_check_every_n_steps: 500
optimizer:
  name: AdamW
  lr: ${if:${model.pretrained},${if:${oc.select:model.lora,false},3e-4,5e-5},1e-3}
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
  name: none
callbacks: {}
sweep: {}
cluster: {}
task:
  _target_: samestep.tasks.regression.Regression
  columns: []
