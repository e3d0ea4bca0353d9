PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test integration bench

demo: .venv/installed
	$(BIN)/paring demo

test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile

integration: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 -m integration

bench: .venv/installed
	$(BIN)/pip install -q -c constraints.txt -e ".[bench]"
	$(BIN)/python benchmarks/run.py $(CASES)

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e ".[dev]"
	touch $@
