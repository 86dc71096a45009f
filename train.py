"""`python train.py ...` is `samestep train ...`."""

import sys

from samestep.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
