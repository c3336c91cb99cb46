PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
PEER := .venv-deepspeed
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile
SOURCES := pyproject.toml setup.py $(wildcard csrc/*/*)

.PHONY: help setup train test test-slow gpu-check lint format reference bench bench-race bench-scaling bench-fine-tuning bench-deepspeed bench-convergence bench-family bench-hosts clean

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

# It installs nothing, so that it works offline. Without .venv it uses PYTHON's own packages.
gpu-check: RUN = $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))
gpu-check: ## Run the GPU tests and the GPU benchmark
	$(RUN) -c 'import torch; assert torch.cuda.is_available(), "this torch sees no CUDA device"'
	$(RUN) setup.py --quiet build_ext --inplace
	$(RUN) -m pytest -m gpu tests/gpu tests/train tests/doctor
	$(RUN) -m benchmarks.gpu

lint: setup ## Check style, types and the direction of imports
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

format: setup ## Format the Python code
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

reference: setup ## Regenerate docs/reference from the config's schema
	$(BIN)/python -m compressed_optim.config.reference docs/reference

bench: setup ## Measure step time, kernel bandwidth, traffic and state
	$(BIN)/python -m benchmarks.step_time
	$(BIN)/python -m benchmarks.traffic

$(PEER)/.installed: pyproject.toml
	$(PYTHON) -m venv $(PEER)
	$(PEER)/bin/pip install --quiet '$(TORCH)' setuptools huggingface_hub safetensors
	DS_ACCELERATOR=cpu $(PEER)/bin/pip install --quiet deepspeed==0.19.6 --editable '.[plot]'
	touch $@

bench-race: setup $(PEER)/.installed ## Race every peer on four simulated links; ARGS adds options
	$(PEER)/bin/python -m benchmarks.race $(ARGS)

bench-scaling: setup ## Measure a step on up to 16 ranks and 250M parameters, and fit a model
	$(BIN)/python -m benchmarks.scaling

bench-fine-tuning: setup ## Fine-tune distilgpt2 through the Trainer, beside AdamW (long)
	OMP_NUM_THREADS=1 $(BIN)/torchrun --standalone --nproc-per-node 2 -m benchmarks.fine_tuning $(ARGS)

bench-deepspeed: setup $(PEER)/.installed ## Time a step beside DeepSpeed's, in an environment of its own
	$(PEER)/bin/python -m benchmarks.versus_deepspeed

bench-convergence: setup $(PEER)/.installed ## Train to AdamW's loss beside every peer (long); ARGS adds options
	$(PEER)/bin/python -m benchmarks.convergence $(ARGS)

bench-family: setup ## The same for ZeroOneAdam, OneBitLamb and a short warm-up (long)
	$(BIN)/python -m benchmarks.family $(ARGS)

bench-hosts: setup ## Measure traffic and loss between hosts in network namespaces
	$(BIN)/python -m benchmarks.two_levels

clean: ## Remove environments and build output, but not runs/
	rm -rf $(VENV) $(PEER) build dist *.egg-info compressed_optim/kernels/*.so
