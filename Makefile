PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
ARGS ?=
# The tests import torch before Heddle can shorten the spinning of its idle threads.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/python -m pytest --numprocesses 2 --dist loadfile

.PHONY: install train test test-slow test-avx2 lint pins-check wheel-check bench bench-scale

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

# What depends on the processor, with Numba, torch and MKL held to AVX2.
test-avx2: install
	NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES=+avx,+avx2,+fma,+f16c,+bmi,+bmi2,+popcnt,+lzcnt \
	ATEN_CPU_CAPABILITY=avx2 ONEDNN_MAX_CPU_ISA=AVX2 MKL_ENABLE_INSTRUCTIONS=AVX2 \
	$(PYTEST) tests/ops tests/devices/test_precision.py tests/released \
		--ignore tests/ops/test_runtime.py $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	shellcheck .ci/run scripts/*.sh scripts/*.sbatch

pins-check: install
	scripts/check_pins.sh $(BIN)/python

wheel-check: install
	scripts/check_install.sh $(BIN)/python

bench: install
	$(BIN)/python scripts/benchmarks/operators.py
	$(BIN)/python scripts/benchmarks/steps.py $(ARGS)

bench-scale: install
	$(BIN)/python scripts/benchmarks/scale.py $(ARGS)
