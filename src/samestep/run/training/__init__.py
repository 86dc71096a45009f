"""The parts of `run/train.py`: resolving a job into a `Run`, its callbacks and logger, and its outcome."""
