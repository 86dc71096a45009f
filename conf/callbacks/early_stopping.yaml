early_stopping:
  _target_: lightning.pytorch.callbacks.EarlyStopping
  monitor: val/loss
  mode: min
  patience: 3 # the validations without improvement that end the run
  min_delta: 0.0
  check_on_train_epoch_end: false
