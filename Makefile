# Every target first makes .venv. Pass settings with ARGS, as in: make train ARGS="trainer.devices=4"
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: setup train test test-cluster drill bench lint format

setup: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable '.[dev]'
	touch $@

train: $(READY)
	$(BIN)/python train.py $(ARGS)

test: $(READY)
	$(BIN)/pytest --numprocesses 2 $(ARGS)

test-cluster: $(READY)  # needs root, and the Debian packages that .ci/run installs
	$(BIN)/pytest -m cluster $(ARGS)

drill: $(READY)
	$(BIN)/python benchmarks/fault_drill.py $(ARGS)

bench: $(READY)
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable '.[bench]'
	$(BIN)/python benchmarks/compare.py $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: $(READY)
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .
