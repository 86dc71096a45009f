# Later entries in this list override earlier ones, and the command line overrides all.
defaults:
  - samestep # every key with its default, and the groups optimizer, scheduler, strategy, logger, callbacks and others
  - _self_
  - task: {{ cookiecutter.__tasks.split() | first }}
  - optional local: default # conf/local/default.yaml: this machine's settings, not tracked
  - experiment: null
  - debug: null

# The keys that people change most. `python train.py --cfg job --resolve` prints them all.
seed: 0
run_dir: null # null: a new folder under runs/. One that holds a checkpoint is resumed

data:
  root: null # a path or a URL. null: the task's built-in data
  micro_batch_size: null # lower it to fit memory: the global batch stays the same

trainer:
  devices: auto # ranks per node. auto: every GPU, or one CPU rank
  precision: 32-true # or bf16-mixed

checkpoint:
  every_n_minutes: 30
