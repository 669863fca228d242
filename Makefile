PYTHON ?= python3
VENV ?= .venv
PYTEST_ARGS ?=
TESTS ?= not long
# rebop needs Python 3.12 or later.
PEER_PYTHON ?= $(PYTHON)
PEERS ?= .venv-peers
GPU_PEERS ?= .venv-peers-gpu

BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: install test test-long test-quick test-gpu lint demo bench bench-gpu

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "Python 3.11 or later is needed. Name one, as in: make PYTHON=python3.12" >&2; exit 1; }
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[dev]'
	touch $@

test: install
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal -m '$(TESTS)' $(PYTEST_ARGS)

test-long:
	$(MAKE) test TESTS=long

test-quick:
	$(MAKE) test TESTS='not long and not slow'

$(VENV)/.cuda: $(INSTALLED)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[dev,cuda]'
	touch $@

GPU_TESTS ?= $(addprefix tests/test_,simulate.py simulator.py events.py approximate*.py stationary.py batches.py abc.py many*.py)

# The statistical tests of the simulators, on each executor that a GPU has.
test-gpu: $(VENV)/.cuda
	for executor in fused xla; do \
		$(BIN)/python -m pytest --gpu-executor $$executor -m '$(TESTS)' $(PYTEST_ARGS) $(GPU_TESTS) || exit; \
	done

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

demo: install
	$(BIN)/proppa infer models/rumour.proppa

$(PEERS)/.installed: experiments/benchmarks/peers.txt
$(GPU_PEERS)/.installed: experiments/benchmarks/peers-gpu.txt
$(PEERS)/.installed $(GPU_PEERS)/.installed:
	$(PEER_PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --requirement $^
	touch $@

BENCHMARKS ?= exact_simulation real_models abc_rumour exact_likelihood lna_likelihood nuts many_fits

bench: install $(PEERS)/.installed
	for name in $(BENCHMARKS); do \
		$(BIN)/python experiments/benchmarks/$$name.py --peers $(abspath $(PEERS))/bin/python || exit; \
	done

GPU_BENCHMARKS ?= gpu many_fits

bench-gpu: $(VENV)/.cuda $(GPU_PEERS)/.installed
	for name in $(GPU_BENCHMARKS); do \
		$(BIN)/python experiments/benchmarks/$$name.py --peers $(abspath $(GPU_PEERS))/bin/python || exit; \
	done
