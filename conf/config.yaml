# Every key, with its default. Later entries in this list override earlier ones, and the command line overrides all.
defaults:
  - _self_
  - optimizer: adamw
  - scheduler: cosine
  - sampler: random
  - strategy: auto
  - logger: tensorboard
  - callbacks: none
  - sweep: none
  - cluster: local
  - task: image_classification
  - optional local: default # conf/local/default.yaml: this machine's settings, not tracked
  - experiment: null
  - debug: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

seed: 0
run_dir: null # null: a new folder under runs/. One that holds a checkpoint is resumed
ckpt_path: null # a checkpoint or a run directory to continue, score or predict with
init_from: null # a checkpoint or a run directory whose weights alone start a new run
trust_checkpoint: false # true lets a checkpoint name any code, which then runs
split: val # what `eval` scores: val or test
input: null # what `predict` or `shard` reads
output: null # what they, or `export`, write

resume:
  allow: [] # keys that define the run and may differ on this resume, such as [optimizer.lr]. data.root: its data

model:
  name: null
  pretrained: false
  ema_decay: null # such as 0.999: evaluate, predict and export with a moving average of the weights

data:
  root: null # a path or an fsspec URL. null: the task's embedded data
  global_batch_size: 32 # samples per optimizer step over all ranks
  micro_batch_size: null # the most a micro-batch holds on average; derives the accumulation
  eval_batch_size: null # null: the mean micro-batch of training
  drop_last: false # leave out each epoch's short last batch
  val_fraction: 0.1 # held out when there is no validation split
  split_seed: 0 # chooses the held-out samples, so that runs with different seeds share them
  num_workers: auto # loader processes per rank
  persistent_workers: true
  image_size: 224 # null: the size the weights were trained at
  augment: none # none, basic or strong
  random_erasing: 0.0 # the share of training images that lose a rectangle
  max_length: 256 # tokens; longer texts are truncated
  text_column: text
  text_pair_column: null # the second sentence of a pair
  image_column: null # in a table of images. null: image, path, file or the like
  label_column: label
  encoding: null # of a table. null: detected
  separator: null # one character, or tab. null: detected
  quoted: null # whether quotation marks enclose cells. null: yes in a CSV, detected in a TSV
  skip_bad_images: false # count and skip an unreadable image, instead of stopping
  cache_dir: null # on the node's own disk: keeps images and shards from slow storage, and tokens
  cache_limit: null # for its images and shards, such as 500GB. null: until the disk is nearly full
  shard_streams: auto # a multiple of the node count, so that each node reads only its own shards
  shard_window: auto # shards that each stream shuffles together

shard: # for `samestep shard`
  size: null # such as 1GB. null: a 256th of the split, at most 1GB
  workers: auto

strategy:
  activation_checkpointing: false # recompute each block in the backward pass: less memory, same result
  compile: false # torch.compile, for any batch shape: true, or a backend's name
  bucket_cap_mb: 25 # DDP all-reduces the gradient in buckets of this size
  compression: null # fp16 or bf16 halves DDP's traffic. Its rounding depends on the layout

# Lightning's names. Its other Trainer arguments work too, without a `+`.
trainer:
  accelerator: auto # auto: CUDA where there is a GPU, else the CPU
  devices: auto # ranks per node. auto: every GPU, or one CPU rank, or what torchrun or srun started
  num_nodes: auto
  precision: 32-true # bf16-mixed, 16-mixed, 64-true
  accumulate_grad_batches: 1 # micro-batches per rank and step
  max_epochs: 3
  max_steps: -1 # when set, it decides the run's length
  max_time: null # DD:HH:MM:SS of training after which this start saves and stops. The same command continues
  gradient_clip_val: null
  gradient_clip_algorithm: norm
  log_every_n_steps: 10
  check_val_every_n_epoch: 1
  val_check_interval: 1.0 # a share of an epoch, or a number of steps
  limit_train_batches: 1.0
  limit_val_batches: 1.0
  deterministic: false
  sync_batchnorm: false # GPUs only. Statistics then span the ranks, and so depend on the layout
  enable_checkpointing: true
  enable_progress_bar: true

checkpoint: # also saved after every validation
  every_n_steps: null
  every_n_minutes: 30
  monitor: val/loss # chooses best.ckpt
  mode: auto # min or max. auto: min for a loss, an error or a perplexity, else max

monitor: # where each rank's time goes
  enabled: true
  grad_norm_every_n_steps: 25 # each rank's own gradient, before averaging; null never

watchdog:
  timeout: 600 # seconds without progress on any rank; null turns it off
  collective_timeout: 1800 # seconds a rank waits for the others in one collective
  replica_check_every_n_steps: 500 # also before every save; null leaves only those

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: runs/${now:%Y-%m-%d_%H-%M-%S}_sweep
    subdir: . # the sweep names its jobs' folders itself
  job:
    chdir: false
