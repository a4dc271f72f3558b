PYTHON ?= python3
PYTHON_3_12 ?= python3.12
VENV ?= .venv
BIN := $(VENV)/bin
# Ray listens on every interface, so it gets a network that has only loopback.
OFF_THE_NETWORK := unshare --net --map-root-user sh -c 'ip link set lo up && exec "$$@"' sh
# Installs a wheel into $$scratch/site, for the rest of the command.
WITH_WHEEL := scratch=$$(mktemp -d) && trap 'rm -rf "$$scratch"' EXIT && \
	scripts/install-into.sh $(VENV) --no-deps --target "$$scratch/site" .

.PHONY: install demo bench bundle check-gpu lint format
.PHONY: test test-faults test-sglang test-clients test-browser test-cluster test-integration test-wheel test-long
.PHONY: test-versions test-bundle

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	scripts/install-into.sh $(VENV) --constraint constraints.txt --editable '.[dev]'
	touch $@

.venv-sglang/installed: scripts/install-sglang-cpu.sh $(wildcard scripts/sglang_cpu/*.*)
	PYTHON=$(PYTHON) scripts/install-sglang-cpu.sh .venv-sglang
	touch $@

.venv-clients/libraries: scripts/install-clients.sh scripts/install-environments.sh scripts/install-programs.sh scripts/light-environments.sh
	PYTHON=$(PYTHON) PYTHON_3_12=$(PYTHON_3_12) scripts/install-clients.sh .venv-clients
	PYTHON=$(PYTHON) scripts/install-environments.sh .venv-clients
	scripts/install-programs.sh .venv-clients
	touch $@

# One of these holds a copy of the package.
.venv-clients/installed: .venv-clients/libraries scripts/install-agents.sh client/pyproject.toml $(shell find arbor -name '*.py')
	PYTHON=$(PYTHON) scripts/install-agents.sh .venv-clients
	touch $@

demo: install
	$(BIN)/arbor demo

bundle:
	PYTHON=$(PYTHON) scripts/make-bundle.sh bundle

# With BUNDLE=DIR these install nothing, and take torch, transformers and accelerate from $(PYTHON).
bench check-gpu: $(if $(BUNDLE),,install)
	$(if $(BUNDLE),scripts/with-bundle.sh $(BUNDLE) $(PYTHON),$(BIN)/python) -m scripts.$(subst -,_,$@) $(ARGS)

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

# Each of these environments takes some 7 GB, for a CUDA build of torch.
test-versions: .venv-sglang/installed
	set -e; for versions in oldest 0.5.23 1.0.1; do \
		PYTHON=$(PYTHON) scripts/install-versions.sh .venv-$$versions $$versions; \
		.venv-$$versions/bin/pytest; \
	done

test-bundle: bundle
	$(PYTHON_3_12) -m venv .venv-bare
	scripts/install-into.sh .venv-bare torch==2.11.0 transformers==5.17.0 accelerate==1.12.0
	$(OFF_THE_NETWORK) $(MAKE) check-gpu BUNDLE=bundle PYTHON=.venv-bare/bin/python ARGS='--patience 2'

test-long: test-wheel test-versions test-bundle .venv-sglang/installed .venv-clients/installed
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
