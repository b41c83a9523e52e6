PYTHON ?= python3
PINS ?= --constraint constraints.txt
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist worksteal

.PHONY: demo test test-all soak cards lint

demo: .venv/.installed
	$(BIN)/python examples/text_classification.py

test: .venv/.installed
	$(PYTEST) -m "not slow and not soak"

test-all: .venv/.installed
	$(PYTEST) -m "not soak"

soak: .venv/.installed
	$(PYTEST) -m soak

# It installs nothing, so that it runs offline on whatever Python has the package and pytest.
cards:
	$(if $(wildcard .venv/.installed),$(BIN)/python,$(PYTHON)) -m tests.cards_report

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet $(PINS) --editable ".[corpus,examples,dev]"
	touch $@
