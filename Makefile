PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
ARGS ?=
# Two processes share the cores, so their idle threads must sleep and not spin.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/python -m pytest --numprocesses 2 --dist loadfile

.PHONY: install train test test-slow lint wheel-check bench bench-scale

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

train: install
	$(BIN)/python train.py model=rgcn $(ARGS)

test: install
	$(PYTEST) -m 'not slow' $(ARGS)

test-slow: install
	$(PYTEST) -m slow $(ARGS)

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
