"""`python train.py ...` is the project's `train` command."""

import sys

from {{ cookiecutter.package_name }}.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
