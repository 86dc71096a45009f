# Every target first makes .venv. Pass settings with ARGS, as in: make train ARGS="trainer.devices=4"
PYTHON ?= python3
TORCH =
TORCH_INDEX ?= https://download.pytorch.org/whl
# One more than two cores, because tests also wait: for timeouts, for disks and for each other's ranks.
WORKERS ?= 3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: setup
setup: $(READY)

$(READY): pyproject.toml constraints.txt $(TORCH:%=.venv/.torch-%)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable '.[dev]'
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

.PHONY: train
train: $(READY)
	$(BIN)/python train.py $(ARGS)

# A thread that spins while it waits takes its core from another test.
test test-slow: export OMP_WAIT_POLICY = PASSIVE

.PHONY: test
test: $(READY)
	$(BIN)/pytest --numprocesses $(WORKERS) --dist loadfile $(ARGS)

.PHONY: test-slow
test-slow: $(READY)  # released samples, hub models, the stand-in GPU, and tests that start many real command lines
	$(BIN)/pytest --numprocesses $(WORKERS) --dist worksteal -m slow $(ARGS)

.PHONY: test-cluster
test-cluster: $(READY)  # needs root, and the Debian packages that .ci/run installs
	$(BIN)/pytest -m cluster $(ARGS)

# tests/test_gpu.py on real GPUs. Ranks are forked, so the libraries that they import must not start CUDA.
.PHONY: test-gpu
test-gpu: $(READY)
	HF_HUB_OFFLINE=1 PYTORCH_NVML_BASED_CUDA_CHECK=1 $(BIN)/python -m pytest --numprocesses 4 -m slow --real-gpu \
		tests/test_gpu.py $(ARGS)

.PHONY: drill
drill: $(READY)
	$(BIN)/python benchmarks/fault_drill.py $(ARGS)

.PHONY: bench
bench: $(READY)
	$(BIN)/python benchmarks/compare.py $(ARGS)

.PHONY: bench-gpu
bench-gpu: $(READY)
	$(BIN)/python benchmarks/gpu.py $(ARGS)

# The manual as a site: open build/site/index.html. Every page is read anew, so that no warning is missed.
.PHONY: docs
docs: $(READY)
	rm -rf build/site build/doctrees
	$(BIN)/sphinx-build --quiet --fail-on-warning --conf-dir docs --doctree-dir build/doctrees . build/site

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
