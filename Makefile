PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-operations test-gpu lint peers bundles bench

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/quickmri demo demo-output

# Two files at a time, each on one thread.
test: install
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

# Schedules, clusters and faults, against real servers. It takes about half an hour.
test-operations: install
	$(BIN)/pytest -o addopts= -ra --import-mode=importlib tests/operations

# Trains and applies each method's network on a GPU, compares the results with the CPU's, and prints the timings.
test-gpu: install
	$(BIN)/python -m benchmarks.gpu_check

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# What the benchmarks compare with. Two are GPL-licensed, so they get an environment of their own.
peers: .peers/installed

.peers/installed:
	$(PYTHON) -m venv .peers
	.peers/bin/pip install --quiet torch==2.13.0 antspyx==0.6.3 blochsimulator==2.9.8 MRzeroCore==1.2.0 deepbet pypulseq
	touch $@

# Trains what tasks/shipped holds, into runs/. Both this and bench need the scans in data/; see docs/benchmarks.md.
bundles: install
	for recipe in $$(LC_ALL=C ls recipes/*.yaml); do $(BIN)/quickmri run $$recipe || exit; done

bench: export QUICKMRI_TEST_DATA ?= $(CURDIR)/data
bench: install peers
	rm -rf runs/bench
	$(BIN)/python -m benchmarks.commands runs/bench/commands
	$(BIN)/python -m benchmarks.preprocessing runs/bench/preprocessing
	$(BIN)/python -m benchmarks.regions runs/bench/regions
	$(BIN)/python -m benchmarks.simulation runs/bench/simulation 1000 5000
	$(BIN)/python -m benchmarks.protocols runs/bench/protocols
	$(BIN)/python -m benchmarks.inference runs/bench/inference
