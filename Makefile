PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
GPU_PYTHON ?= 3.12
GPU_MACHINE ?= x86_64
BIN := $(VENV)/bin
PEER := .venv-deepspeed
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile
SOURCES := pyproject.toml setup.py $(wildcard csrc/*/*)

.PHONY: help setup train test test-slow gpu-wheels gpu-check lint format docs reference bench-race bench-convergence bench-diloco bench-fine-tuning bench-scenarios bench-kernels bench-memory bench-scaling bench-faults clean

help: ## List these commands
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "%-18s %s\n", $$1, $$2}' Makefile

setup: $(VENV)/.installed ## Make the environment and build the kernels

$(VENV)/.installed: $(SOURCES)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet '$(TORCH)'
	DS_ACCELERATOR=cpu $(BIN)/pip install --quiet '$(TORCH)' --editable '.[dev]'
	touch $@

train: setup ## Train a small GPT with OneBitAdam and with AdamW; ARGS adds options
	$(BIN)/compressed-optim train --compare $(ARGS)

test: setup ## Run the tests, but not the slow ones; ARGS goes to pytest
	$(PYTEST) -m 'not slow' $(ARGS)

test-slow: setup ## Run the slow tests, with the long fault campaign; ARGS goes to pytest
	$(PYTEST) -m slow $(ARGS)

gpu-wheels: ## Gather in wheels/ what gpu-check needs offline, for the Python in GPU_PYTHON
	$(PYTHON) -m pip download --quiet --dest wheels --only-binary=:all: --python-version $(GPU_PYTHON) \
	  --platform manylinux2014_$(GPU_MACHINE) --platform manylinux_2_28_$(GPU_MACHINE) \
	  pip setuptools pydantic hjson tqdm filelock hypothesis psutil pytest pytest-timeout pytest-xdist

gpu-check: ## Test, train and benchmark on a GPU, offline, in ten minutes; ARGS=--rehearse needs none
	$(PYTHON) -m benchmarks.gpu_check $(ARGS)

lint: setup ## Check style, types and the direction of imports
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

format: setup ## Format the Python code
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

docs: setup ## Build the manual as a searchable site in build/docs; a broken link fails it
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs . build/docs
	cp build/docs/README.html build/docs/index.html

reference: setup ## Regenerate docs/reference from the config's schema
	$(BIN)/python -m compressed_optim.config.reference docs/reference

$(PEER)/.installed: pyproject.toml
	$(PYTHON) -m venv $(PEER)
	$(PEER)/bin/pip install --quiet '$(TORCH)' setuptools huggingface_hub safetensors
	DS_ACCELERATOR=cpu $(PEER)/bin/pip install --quiet deepspeed==0.19.6 --editable '.[plot]'
	touch $@

# Only DeepSpeed's entrants need the environment with its last release that had them.
RACING := $(if $(findstring DeepSpeed,$(ARGS)),$(PEER),$(VENV))

bench-race: setup $(RACING)/.installed ## Time whole runs to AdamW's loss on slow links (long); ARGS adds options
	$(RACING)/bin/python -m benchmarks.race $(ARGS)

bench-convergence: setup $(RACING)/.installed ## Compare whole runs' loss and bytes with DDP's (long); ARGS adds options
	OMP_NUM_THREADS=1 $(RACING)/bin/python -m benchmarks.convergence $(ARGS)

bench-diloco: setup ## The same for OneBitDiLoCo, in runs of 2,400 steps (long); ARGS adds options
	OMP_NUM_THREADS=1 $(BIN)/python -m benchmarks.diloco $(ARGS)

bench-fine-tuning: setup ## The same for distilgpt2 through the Trainer (long); ARGS adds options
	OMP_NUM_THREADS=1 $(BIN)/torchrun --standalone --nproc-per-node 2 -m benchmarks.losses.fine_tuning $(ARGS)

bench-scenarios: setup ## Train a small GPT on many ranks, and at our weak spots (long); ARGS adds options
	$(BIN)/python -m benchmarks.losses.scenarios $(ARGS)

bench-kernels: setup ## Time a step's own computation, and each large kernel; ARGS adds options
	$(BIN)/python -m benchmarks.kernels $(ARGS)

bench-memory: setup ## Measure peak memory in each phase, beside fused AdamW; ARGS adds options
	$(BIN)/python -m benchmarks.memory $(ARGS)

bench-scaling: setup ## Measure a step on up to 16 ranks and 250M parameters; ARGS adds options
	$(BIN)/python -m benchmarks.scaling $(ARGS)

bench-faults: setup ## Kill, freeze, unplug and wipe hosts, and time what it costs (long); ARGS adds options
	$(BIN)/python -m benchmarks.faults $(ARGS)

clean: ## Remove environments and build output, but not runs/
	rm -rf $(VENV) $(PEER) build dist *.egg-info compressed_optim/kernels/*.so
