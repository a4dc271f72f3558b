PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: install demo bench check-gpu test test-faults test-sglang test-clients test-browser test-cluster test-wheel lint format

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/arbor demo

bench: install
	$(BIN)/python -m scripts.bench

check-gpu: install
	$(BIN)/python -m scripts.check_gpu

test: install
	$(BIN)/pytest

test-faults: install
	$(BIN)/pytest -m faults

test-browser: install
	$(BIN)/pytest -m browser

# Ray listens on every interface, so it gets a network that has only loopback.
test-cluster: install
	unshare --net --map-root-user sh -c 'ip link set lo up && exec $(BIN)/pytest -m cluster'

# The demo runs from a wheel and outside the checkout, as it does for users.
test-wheel: install
	scratch=$$(mktemp -d) && trap 'rm -rf "$$scratch"' EXIT && \
	$(BIN)/pip install --quiet --no-deps --target "$$scratch/site" . && cd "$$scratch" && \
	OMP_NUM_THREADS=1 PYTHONPATH=$$scratch/site $(abspath $(BIN))/python -m arbor.cli demo --storage storage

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
