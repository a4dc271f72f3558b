PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Ray listens on every interface, so it gets a network that has only loopback.
OFF_THE_NETWORK := unshare --net --map-root-user sh -c 'ip link set lo up && exec "$$@"' sh
# Installs a wheel into $$scratch/site, for the rest of the command.
WITH_WHEEL := scratch=$$(mktemp -d) && trap 'rm -rf "$$scratch"' EXIT && \
	scripts/install-into.sh $(VENV) --no-deps --target "$$scratch/site" .

.PHONY: install demo bench check-gpu lint format
.PHONY: test test-faults test-sglang test-clients test-browser test-cluster test-integration test-wheel test-long

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	scripts/install-into.sh $(VENV) --constraint constraints.txt --editable '.[dev]'
	touch $@

.venv-sglang/installed: scripts/install-sglang-cpu.sh $(wildcard scripts/sglang_cpu/*.*)
	PYTHON=$(PYTHON) scripts/install-sglang-cpu.sh .venv-sglang
	touch $@

.venv-clients/libraries: scripts/install-old-clients.sh scripts/install-environments.sh
	PYTHON=$(PYTHON) scripts/install-old-clients.sh .venv-clients
	PYTHON=$(PYTHON) scripts/install-environments.sh .venv-clients
	touch $@

# One of these holds a copy of the package.
.venv-clients/installed: .venv-clients/libraries scripts/install-agents.sh client/pyproject.toml $(shell find arbor -name '*.py')
	PYTHON=$(PYTHON) scripts/install-agents.sh .venv-clients
	touch $@

demo: install
	$(BIN)/arbor demo

bench: install
	$(BIN)/python -m scripts.bench

check-gpu: install
	$(BIN)/python -m scripts.check_gpu

test: install
	$(BIN)/pytest

test-faults test-browser: test-%: install
	$(BIN)/pytest -m '$* and not long'

test-sglang test-clients: test-%: install .venv-%/installed
	$(BIN)/pytest -m '$* and not long'

# The four above in one process, which saves importing everything four times.
test-integration: install .venv-sglang/installed .venv-clients/installed
	$(BIN)/pytest -m '(faults or browser or sglang or clients) and not long'

test-cluster: install
	$(OFF_THE_NETWORK) $(BIN)/pytest -m 'cluster and not long'

# The demo runs from a wheel and outside the checkout, as it does for users.
test-wheel: install
	$(WITH_WHEEL) && cd "$$scratch" && \
	OMP_NUM_THREADS=1 PYTHONPATH=$$scratch/site $(abspath $(BIN))/python -m arbor.cli demo --storage storage

test-long: test-wheel .venv-sglang/installed .venv-clients/installed
	$(OFF_THE_NETWORK) $(BIN)/pytest -m 'cluster and long'
	$(BIN)/pytest -m '(long or light) and not cluster' --real-processes

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(WITH_WHEEL) && diff --recursive --exclude __pycache__ arbor "$$scratch/site/arbor"

format: install
	$(BIN)/ruff check --fix-only --quiet
	$(BIN)/ruff format
