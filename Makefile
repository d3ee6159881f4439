PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
ARGS ?=

.PHONY: install train test lint wheel-check bench bench-scale

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

train: install
	$(BIN)/python train.py model=rgcn $(ARGS)

test: install
	$(BIN)/python -m pytest $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	shellcheck .ci/run scripts/*.sh scripts/*.sbatch

wheel-check: install
	scripts/check_install.sh $(BIN)/python

bench: install
	$(BIN)/python scripts/benchmarks/operators.py
	$(BIN)/python scripts/benchmarks/steps.py $(ARGS)

bench-scale: install
	$(BIN)/python scripts/benchmarks/scale.py $(ARGS)
