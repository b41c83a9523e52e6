PYTHON ?= python3
PINS ?= --constraint constraints.txt
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/.installed
	$(BIN)/python examples/text_classification.py

test: .venv/.installed
	$(BIN)/python -m pytest --numprocesses 2

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet $(PINS) --editable ".[corpus,examples,dev]"
	touch $@
