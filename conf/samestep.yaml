# What every project's config.yaml starts from. docs/reference/keys.md lists the keys.
defaults:
  - declared_defaults # from the settings.py of each package
  - optimizer: adamw
  - scheduler: cosine
  - sampler: random
  - strategy: auto
  - logger: tensorboard
  - callbacks: none
  - sweep: none
  - cluster: local
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: runs/${now:%Y-%m-%d_%H-%M-%S}_sweep
    subdir: . # the sweep names its jobs' folders itself
  job:
    chdir: false
