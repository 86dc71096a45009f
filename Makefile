# Every target first makes .venv. Pass settings with ARGS, as in: make train ARGS="trainer.devices=4"
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: setup
setup: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable '.[dev]'
	touch $@

.PHONY: train
train: $(READY)
	$(BIN)/python train.py $(ARGS)

.PHONY: test
test: $(READY)
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

.PHONY: test-slow
test-slow: $(READY)  # released samples, hub models, and tests that start many real command lines
	$(BIN)/pytest --numprocesses 2 -m slow $(ARGS)

.PHONY: test-cluster
test-cluster: $(READY)  # needs root, and the Debian packages that .ci/run installs
	$(BIN)/pytest -m cluster $(ARGS)

.PHONY: drill
drill: $(READY)
	$(BIN)/python benchmarks/fault_drill.py $(ARGS)

.PHONY: bench
bench: $(READY)
	$(BIN)/python benchmarks/compare.py $(ARGS)

.PHONY: lint
lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

.PHONY: format
format: $(READY)
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .
	$(BIN)/python scripts/list_keys.py
