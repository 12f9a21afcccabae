# Every target installs what it needs into $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TORCH := torch==2.13.0
PIP := $(BIN)/python -m pip install --quiet
# Each worker imports torch and the frameworks, so more than a few gain nothing.
PYTEST_ARGS ?= --numprocesses auto --maxprocesses 4 --dist worksteal
RELEASES ?= lightning-1.8 lightning-1.9 lightning-2.1 transformers-4.44 transformers-4.49 transformers-4.57
TORCHES ?= 2.6.0 2.14.1
MODELLED_ARGS ?=
BENCH_ARGS ?= --plot build/bench.png
GPU_CHECK_ARGS ?=
FAKECUDA := PYTHON=$(abspath $(BIN))/python benchmarks/fakecuda/run
SEES_A_GPU := import sys, torch; sys.exit(not torch.cuda.is_available())
SIMULATE_IF_FEW := import torch; print("--simulate 2" * (torch.cuda.device_count() < 2))

.PHONY: help install demo lint quick test operators test-fakecuda test-rig torches releases gpu-check
.PHONY: modelled bench bench-simulated

help:
	@sed -n 's/^\([a-z-]*\):.*## \(.*\)/make \1|\2/p' Makefile | awk -F'|' '{ printf "%-22s%s\n", $$1, $$2 }'

install: $(VENV)/.with-dev ## set up everything for development

demo: $(VENV)/.with-demo ## run a one-GPU script on two devices, show what the default mends and which way it runs, and train a GAN
	@set -e; launch="$(BIN)/python -m dp_patch $$($(BIN)/python -c '$(SIMULATE_IF_FEW)')"; \
	for devices in '' '--devices 0,1 --shares even --explain'; do \
	echo "\$$" $$launch $$devices examples/one_gpu.py; $$launch $$devices examples/one_gpu.py 2>&1; echo; done
	$(BIN)/python examples/quickstart.py
	@echo
	$(BIN)/python examples/whole_batch.py
	@echo
	$(BIN)/python examples/gan.py

quick: $(VENV)/.with-dev ## run the suite without its slow tests
	$(BIN)/python -m pytest $(PYTEST_ARGS) -m 'not slow'

test: $(VENV)/.with-dev ## run the suite, on real GPUs if there are two and else on simulated devices
	$(BIN)/python -m pytest $(PYTEST_ARGS)

operators: $(VENV)/.with-dev ## check the rules of exact calls against torch's own samples of every operator and layer
	$(BIN)/python -m pytest $(PYTEST_ARGS) tests/operators

test-fakecuda: $(VENV)/.with-dev ## run the suite on two of fakecuda's devices, where torch's own CUDA paths run
	$(FAKECUDA) -n 2 -m pytest $(PYTEST_ARGS)

test-rig: $(VENV)/.with-dev ## check fakecuda itself, and the modelled benchmark
	$(FAKECUDA) -n 2 -m pytest tests/rig

torches: $(VENV)/.with-dev ## run the suite on the oldest and the newest torch, which it downloads once
	@set -e; for version in $(TORCHES); do echo "torch $$version"; \
	$(BIN)/python tests/nullcuda -n 0 -t $$version -m pytest $(PYTEST_ARGS); done

lint: $(VENV)/.with-dev ## run ruff and mypy
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

modelled: $(VENV)/.with-dev ## print step times on modelled GPUs, at large and small batches; try MODELLED_ARGS=--help
	$(FAKECUDA) -n 8 -m benchmarks.modelled $(MODELLED_ARGS)

bench: ## time one GPU, stock, both modes and DDP with the torch that is installed; without a GPU, simulate
	@if $(PYTHON) -c '$(SEES_A_GPU)' 2>/dev/null; then $(PYTHON) -m benchmarks --one-gpu; else $(MAKE) bench-simulated; fi

bench-simulated: $(VENV)/.with-bench ## compare host time, bytes and memory with stock's, on simulated devices
	$(BIN)/python -m benchmarks.steps
	@echo
	$(BIN)/python -m benchmarks --simulate $(BENCH_ARGS)

releases: $(VENV)/.with-dev ## run the frameworks' tests with older releases of Lightning and transformers
	@set -e; for release in $(RELEASES); do echo "$$release"; case $$release in \
	lightning-*) tests='tests/frameworks/test_lightning*.py' ;; *) tests=tests/frameworks/test_huggingface.py ;; esac; \
	.ci/with $$release $(BIN)/python -m pytest $(PYTEST_ARGS) $$tests; done

# It installs nothing, so dp_patch comes from this folder. TF32 would hide differences behind its own rounding.
gpu-check: export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu-check: export PYTEST_DISABLE_PLUGIN_AUTOLOAD := 1
gpu-check: export NVIDIA_TF32_OVERRIDE := 0
gpu-check: ON_GPUS = $(PYTHON) -m pytest -p dp_patch._activation.pytest_plugin --gpus $(GPU_CHECK_ARGS)
gpu-check: ## run the tests on real GPUs, with the torch that is installed; one or two GPUs stand in for more
	@$(PYTHON) -c '$(SEES_A_GPU)' || { echo "$(PYTHON) sees no GPU. Set PYTHON to one that does, or use: make test"; exit 1; }
	@$(PYTHON) -c 'import expecttest, hypothesis, numpy, pytest, wrapt' || \
	{ echo "This check needs: pip install expecttest hypothesis numpy pytest wrapt"; exit 1; }
	@status=0; results=; \
	step() { name=$$1; shift; printf '\n== %s\n' "$$name"; \
	$(ON_GPUS) "$$@"; case $$? in 0) result=passed ;; 5) result='no test selected' ;; *) result=FAILED; status=1 ;; esac; \
	results="$$results$$result: $$name\n"; }; \
	step "the suite" tests --ignore tests/activation --ignore tests/simulator; \
	step "the stream sanitizer" --sanitize tests/transport; \
	step "torch's samples of operators and layers" tests/operators; \
	printf '\n%b' "$$results"; exit $$status

# torch goes in first and alone, or a package that depends on it would choose the version.
$(VENV)/.with-torch:
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	@echo "Installing $(TORCH). The first time, this can take some minutes."
	$(PIP) $(TORCH)
	@touch $@

# torch warns when it is imported without numpy.
$(VENV)/.with-demo: PACKAGES := --editable . numpy
$(VENV)/.with-bench: PACKAGES := --editable ".[bench]"
$(VENV)/.with-dev: PACKAGES := --editable ".[dev]"
$(addprefix $(VENV)/.with-,demo bench dev): $(VENV)/.with-torch pyproject.toml dp_patch.pth
	$(PIP) $(TORCH) $(PACKAGES)
	@touch $@
