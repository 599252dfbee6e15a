# Needs Python 3.11 or later and make. Everything else goes into .venv.
PYTHON ?= python3
BIN := .venv/bin
ROWS := $(BIN)/powersig simulate corpus --set survey
UNMEASURED := share_serving time_share vary_work jitter power_cap fused_opt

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

# Run this after any change to the simulator, the survey features or the default recipe.
model: setup
	$(ROWS) --out traces/simulated-paper --captures 1 --evasion none
	$(ROWS) --out traces/simulated-tokens --captures 1 --workloads decode,graph_decode,serving --family all
	$(ROWS) --out traces/simulated-loops --captures 2 --workloads non-ai --varied
	$(ROWS) --out traces/simulated-evasions --captures 1 --workloads none $(addprefix --evasion ,$(UNMEASURED))
	$(BIN)/powersig train traces/llm-corpus.csv traces/small-model-corpus.csv traces/simulated-* --harden \
		--device "NVIDIA H200 NVL" --probe "Rogowski coil" --out models/h200.json

benchmarks: setup
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/memory.py
	$(BIN)/python benchmarks/text_reading.py
	$(BIN)/python benchmarks/simulation.py
	$(BIN)/python benchmarks/rate_agreement.py

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
