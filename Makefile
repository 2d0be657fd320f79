PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-small test-real test-install lint benchmark catalogue

demo: $(VENV)/.run
	$(BIN)/jaxprobe demo

test: test-small test-real

test-small: $(VENV)/.dev
	$(BIN)/pytest -m "not real and not install" -n 2 --dist loadscope

test-real: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -m real -n 2 --dist loadscope

test-install: $(VENV)/.dev
	$(BIN)/pytest -m install

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(VENV)/.dev
	$(BIN)/python -m benchmarks.sweeps

catalogue: $(VENV)/.run
	$(BIN)/python -m jaxprobe.cli.catalogue > weights/README.md

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.run: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@ $(VENV)/.run
