PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test lint peers

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/quickmri demo demo-output

test: install
	$(BIN)/pytest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# What the benchmarks compare with. Two are GPL-licensed, so they get an environment of their own.
peers:
	$(PYTHON) -m venv .peers
	.peers/bin/pip install --quiet torch==2.13.0 antspyx==0.6.3 blochsimulator==2.9.8 MRzeroCore==1.2.0 deepbet pypulseq
