# Every target sets up .venv first, if it has to.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench clean

demo: .venv/.demo
	$(BIN)/ebmdsl demo

test: .venv/.dev
	$(BIN)/pytest -q -n auto

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.bench
	$(if $(DATA),,$(error name the data folder: make bench DATA=FOLDER))
	@# PGMax asks for TensorFlow and Jupyter, which only its examples use.
	$(BIN)/python -m pip install --quiet --no-deps pgmax==0.6.1
	$(BIN)/python -m benchmarks "$(DATA)"

clean:
	rm -rf .venv ebmdsl-demo

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.demo: EXTRAS = draw
.venv/.dev: EXTRAS = draw,dev
.venv/.bench: EXTRAS = bench
.venv/.demo .venv/.dev .venv/.bench: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$(EXTRAS)]"
	touch $@
