# Every target first makes .venv. Pass settings with ARGS, as in: make train ARGS="trainer.devices=4"
PYTHON ?= python3
EXTRAS ?= dev,lora,notebooks,onnx,timm
TORCH =
TORCH_INDEX ?= https://download.pytorch.org/whl
BIN := .venv/bin
READY := .venv/.ready

.PHONY: setup train test lint format wheel upgrade
setup: $(READY)

# pip would keep an installed samestep of the same version number, so that is removed first.
$(READY): pyproject.toml constraints.txt $(TORCH:%=.venv/.torch-%)
	$(PYTHON) -m venv .venv
	$(BIN)/pip uninstall -qq --yes samestep
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable '.[$(EXTRAS)]'
	touch $@

# `make setup TORCH=cu126` takes that build of torch, and not PyPI's.
# An earlier build's CUDA libraries are removed, because those of the new one have the same paths.
.venv/.torch-%:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt --force-reinstall --no-deps \
		--index-url $(TORCH_INDEX)/$* torch torchvision
	for name in $$($(BIN)/pip freeze | grep -o '^nvidia[-_][^=]*'); do $(BIN)/pip uninstall -qq --yes $$name; done
	rm -f .venv/.torch-*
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
