# Needs Python 3.11 or later and make. Everything else goes into .venv.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt
ROWS := $(BIN)/powersig simulate corpus --set survey
UNMEASURED := share_serving time_share vary_work jitter power_cap fused_opt

.PHONY: demo test lint lowest setup dev model benchmarks

demo: setup
	$(BIN)/powersig evaluate traces/llm-corpus.csv --out out/evaluation
	$(BIN)/python examples/hidden_training.py out/node
	$(BIN)/powersig enroll out/node/enrolled.csv --declared inference --out out/node/reference.json
	$(BIN)/powersig verify out/node/node.csv --declared out/node/declared.toml --reference out/node/reference.json \
		--report out/report; test $$? = 1

# pytest fills the cores, so each test keeps to one unless it asks for more.
test: dev
	OMP_NUM_THREADS=1 LOKY_MAX_CPU_COUNT=1 $(BIN)/pytest -q -n auto --dist worksteal

lint: dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# The tests, or those in TESTS, at the lowest versions that pyproject.toml allows, in an environment of their own.
# PyTorch is never installed here, as pip would take a CUDA build. It is borrowed from .venv if it is there.
LOWEST ?= out/lowest
lowest:
	$(PYTHON) -m venv --clear $(LOWEST)
	grep -oE '"[A-Za-z0-9_-]+>=[0-9.]+' pyproject.toml | sed 's/"//; s/>=/==/' > $(LOWEST)/pins.txt
	$(LOWEST)/bin/pip install --quiet --constraint $(LOWEST)/pins.txt --no-deps accelerate peft
	$(LOWEST)/bin/pip install --quiet --constraint $(LOWEST)/pins.txt --no-warn-conflicts transformers networkx sympy \
		--editable ".[dask,hdf5,metrics,nvml,optuna,parquet,picoscope,tdms]" \
		hatchling hypothesis ipykernel nbclient pytest securesystemslib
	find $(CURDIR)/.venv/lib -mindepth 3 -maxdepth 3 \( -name '*torch*' -o -name nvidia \) \
		-exec ln -s {} $(LOWEST)/lib/*/site-packages \; || true
	OMP_NUM_THREADS=1 LOKY_MAX_CPU_COUNT=1 $(LOWEST)/bin/python -m pytest -q $(TESTS)

# Run this after any change to the simulator, the features or the recipes. It takes up where it stopped: remove
# out/model first if the simulator or the features changed.
CORPORA := world disguises near-1 near-2 other-world sweep usual serving
DRAW = $(BIN)/powersig simulate $(1) --set survey+structure --out $(@D)
NEAR = $(addprefix --evasion ,$(sort $(wildcard models/attacks/round-$(1)/*.json)))
model: out/model/tables $(CORPORA:%=out/model/%/manifest.csv)
	$(BIN)/powersig train traces/llm-corpus.csv traces/small-model-corpus.csv traces/simulated-* --harden \
		--waveforms out/model/world --device "NVIDIA H200 NVL" --probe "Rogowski coil" --out out/model/ungated.json
	$(BIN)/powersig harden $(addprefix out/model/,disguises near-1 near-2 world) --model out/model/ungated.json \
		$(addprefix --guard out/model/,sweep other-world usual serving) --out models/h200.json

out/model/tables: | .venv/installed-torch
	$(ROWS) --out traces/simulated-paper --captures 1 --evasion none
	$(ROWS) --out traces/simulated-tokens --captures 1 --workloads decode,graph_decode,serving --family all
	$(ROWS) --out traces/simulated-loops --captures 2 --workloads non-ai --varied
	$(ROWS) --out traces/simulated-serving --captures 20 --workloads serving --family all --varied --seed 1
	$(ROWS) --out traces/simulated-evasions --captures 1 --workloads none $(addprefix --evasion ,$(UNMEASURED))
	$(BIN)/powersig simulate sweep --set survey --recordings 3000 --out traces/simulated-sweep
	mkdir -p $(@D) && touch $@

world := world
other-world := world --recordings 800 --seed 1
disguises := disguises --recordings 1500
near-1 := disguises --recordings 1000 --seed 1 $(call NEAR,1)
near-2 := disguises --recordings 500 --seed 2 $(call NEAR,2)
sweep := sweep --recordings 700 --seed 5
usual := corpus --workloads prefill,decode,serving --family all --captures 3
serving := corpus --workloads serving --family all --captures 12 --varied --seed 2
out/model/%/manifest.csv: | .venv/installed-torch
	$(call DRAW,$($*))

benchmarks: setup
	for name in commands speed scaling monitoring simulation; do $(BIN)/python benchmarks/$$name.py || exit; done

setup: .venv/installed
dev: .venv/installed-dev

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/installed-%: .venv/installed
	$(INSTALL) --editable ".[$*]"
	touch $@
