PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

.PHONY: demo test test-all test-cluster lint benchmark install

demo: install
	$(BIN)/redomain run demo --tables table1,shortcuts

test: install
	$(PYTEST) -m "not slow"

test-all: install
	$(PYTEST)

test-cluster: install
	tests/cluster.sh $(BIN)/pytest tests/test_cluster.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: install
	$(BIN)/python -m benchmarks

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable ".[dev]"
	touch $@
