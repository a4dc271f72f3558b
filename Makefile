PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: install demo bench test test-faults test-sglang test-clients test-browser lint format

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/arbor demo

bench: install
	$(BIN)/python -m scripts.bench

test: install
	$(BIN)/pytest

test-faults: install
	$(BIN)/pytest -m faults

test-browser: install
	$(BIN)/pytest -m browser

.venv-sglang/installed: scripts/install-sglang-cpu.sh $(wildcard scripts/sglang_cpu/*.*)
	PYTHON=$(PYTHON) scripts/install-sglang-cpu.sh .venv-sglang
	touch $@

test-sglang: install .venv-sglang/installed
	$(BIN)/pytest -m sglang

.venv-clients/installed: scripts/install-old-clients.sh
	PYTHON=$(PYTHON) scripts/install-old-clients.sh .venv-clients
	touch $@

test-clients: install .venv-clients/installed
	$(BIN)/pytest -m clients

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install
	$(BIN)/ruff check --fix-only --quiet
	$(BIN)/ruff format
