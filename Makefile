# Needs Python 3.11 or later and make. Everything else goes into .venv.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint setup model benchmarks

demo: setup
	$(BIN)/powersig evaluate traces/llm-corpus.csv --out out/evaluation
	$(BIN)/powersig train traces/llm-corpus.csv --shuffles 2 --out out/model.json --quiet
	$(BIN)/powersig classify traces/small-model-corpus.csv --model out/model.json

test: setup
	$(BIN)/pytest -q -n auto --dist loadfile

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

model: setup
	$(BIN)/powersig train --out models/h200.json

benchmarks: setup
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/memory.py
	$(BIN)/python benchmarks/text_reading.py

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
