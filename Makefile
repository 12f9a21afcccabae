# Every target installs what it needs into $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TORCH := torch==2.13.0
PIP := $(BIN)/python -m pip install --quiet
# Each worker imports torch and the frameworks, so more than a few gain nothing.
PYTEST_ARGS ?= --numprocesses auto --maxprocesses 4 --dist worksteal
RELEASES ?= lightning-1.8 lightning-1.9 lightning-2.1 transformers-4.44 transformers-4.49 transformers-4.57
BENCH_ARGS ?= --plot build/bench.png

.PHONY: help install demo test operators lint bench releases matrix gpu-check

help:
	@sed -n 's/^\([a-z-]*\):.*## \(.*\)/make \1|\2/p' Makefile | awk -F'|' '{ printf "%-16s%s\n", $$1, $$2 }'

install: $(VENV)/.with-dev ## set up everything for development

demo: $(VENV)/.with-demo ## show failures of stock DataParallel beside both modes of dp_patch, then train a GAN
	$(BIN)/python examples/quickstart.py
	@echo
	$(BIN)/python examples/whole_batch.py
	@echo
	$(BIN)/python examples/gan.py

test: $(VENV)/.with-dev ## run the suite, on real GPUs if there are two and else on simulated devices
	$(BIN)/python -m pytest $(PYTEST_ARGS)

operators: $(VENV)/.with-dev ## check the rules of exact calls against torch's own samples of every operator and layer
	$(BIN)/python -m pytest $(PYTEST_ARGS) tests/operators

lint: $(VENV)/.with-dev ## run ruff and mypy
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: $(VENV)/.with-bench ## compare the cost with stock's
	$(BIN)/python -m benchmarks.steps
	@echo
	$(BIN)/python -m benchmarks --one-gpu $(BENCH_ARGS)

releases: $(VENV)/.with-dev ## run the frameworks' tests with older releases of Lightning and transformers
	@set -e; for release in $(RELEASES); do echo "$$release"; case $$release in \
	lightning-*) tests='tests/frameworks/test_lightning*.py' ;; *) tests=tests/frameworks/test_huggingface.py ;; esac; \
	.ci/with $$release $(BIN)/python -m pytest $(PYTEST_ARGS) $$tests; done

matrix: $(VENV)/.with-matrix releases ## run those, and the suite on the oldest and newest torch and Python
	$(BIN)/nox $(NOX_ARGS)

gpu-check: $(VENV)/.with-dev ## run the suite and the operator checks on real GPUs; a single one stands in for two, as device_ids=[0, 0]
	@$(BIN)/python -c 'import sys, torch; n = torch.cuda.device_count(); \
	print("torch", torch.__version__, "sees", [torch.cuda.get_device_name(i) for i in range(n)]); \
	sys.exit(None if n else "This check needs a GPU. Without one, use: make test")'
	set -e; one_gpu=$$($(BIN)/python -c 'import torch; print("--one-gpu" * (torch.cuda.device_count() == 1))'); \
	for tests in tests tests/operators; do $(BIN)/python -m pytest $$one_gpu $$tests; done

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

$(VENV)/.with-matrix:
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP) nox
	@touch $@
