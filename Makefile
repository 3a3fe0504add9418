# Every target makes the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
WORKDIR ?= runs/quickstart
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest
ON_A_GPU := tests/models tests/esopt tests/rl/policy_gradient tests/rl/rollout

.PHONY: install quickstart test test-gpu test-mesh test-kills test-peers test-install test-docs test-compile test-slurm lint format reference bench

install: $(VENV)/.core

quickstart: $(VENV)/.core
	$(BIN)/esopt train --config=quickstart --workdir="$(WORKDIR)"
	@echo 'Open $(WORKDIR)/report.html. To export: $(BIN)/esopt export --workdir=$(WORKDIR) --out=runs/model'

test: $(VENV)/.test
	$(PYTEST) -n auto --maxprocesses=4 --dist=loadfile

test-gpu: $(VENV)/.test
	JAX_PLATFORMS=cuda,cpu $(PYTEST) -n auto --maxprocesses=12 $(ON_A_GPU)

test-mesh: $(VENV)/.test
	$(PYTEST) -m mesh -n 2 --dist=loadfile

test-kills: $(VENV)/.test
	$(PYTEST) -m kills --capture=no

test-peers: $(VENV)/.test $(VENV)/.peers
	$(PYTEST) -m peers -n 2

test-install: $(VENV)/.test
	$(PYTEST) -m install

test-docs: $(VENV)/.test
	$(PYTEST) -m docs -n 2

test-compile: $(VENV)/cuda/.compile
	$(VENV)/cuda/bin/python -m pytest -m compile -n 2 tests/compile
	$(VENV)/cuda/bin/python -m pytest -n 2 tests/models/test_attention.py

test-slurm: $(VENV)/.test
	$(PYTEST) -m slurm

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.lint
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

reference: $(VENV)/.core
	$(BIN)/python docs/make_reference.py

bench: $(VENV)/.peers
	$(BIN)/esopt bench es

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: setup.cfg | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

$(VENV)/.test $(VENV)/.lint: $(VENV)/.%: $(VENV)/.core
	$(BIN)/pip install --quiet --editable ".[$*]"
	@touch $@

# The version of PyTorch that the documented figures were measured against.
$(VENV)/.peers: $(VENV)/.core
	$(BIN)/pip install --quiet --editable ".[peers]" torch==2.13.0
	@touch $@

# An environment of its own: without NVIDIA's libraries, the CUDA plugin makes JAX log an error whenever it starts.
$(VENV)/cuda/.compile: setup.cfg
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --editable ".[cuda-compile]" pytest pytest-xdist
	@touch $@
