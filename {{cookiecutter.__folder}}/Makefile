# Every target first makes .venv. Pass settings with ARGS, as in: make train ARGS="trainer.devices=4"
PYTHON ?= python3
EXTRAS ?= dev,lora,notebooks,onnx,timm
BIN := .venv/bin
READY := .venv/.ready

.PHONY: setup train test lint format wheel upgrade
setup: $(READY)

# pip would keep an installed samestep of the same version number, so that is removed first.
$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip uninstall -qq --yes samestep
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable '.[$(EXTRAS)]'
	touch $@

train: $(READY)
	$(BIN)/python train.py $(ARGS)

test: $(READY)
	$(BIN)/pytest $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: $(READY)
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

wheel: $(READY)
	$(BIN)/python -m build

upgrade:
	$(PYTHON) scripts/upgrade.py "$(FROM)" "$(REV)"
	$(MAKE) setup
