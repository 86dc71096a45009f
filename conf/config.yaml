# Later entries in this list override earlier ones, and the command line overrides all.
defaults:
  - samestep # every key with its default: see docs/reference/keys.md
  - _self_ # keys that you add below
  - task: image_classification
  - optional local: default # conf/local/default.yaml: this machine's settings, not tracked
  - experiment: null
  - debug: null
