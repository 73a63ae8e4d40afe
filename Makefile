PYTHON ?= python3
VENV ?= .venv
REQUIREMENTS ?= -r requirements-dev.txt
LIBTPU ?= libtpu==0.0.42.1
MACHINE ?= $(shell uname -n)
BIN := $(VENV)/bin
ASV := $(BIN)/asv
# The suite's programs are tiny, so two workers of one thread each beat one of two.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal
# libtpu stays off the import path: loaded by a plain jax.devices(), it looks for a cloud server.
INSTALL_COMPILER := $(BIN)/pip install --quiet --upgrade --no-deps --target $(VENV)/libtpu '$(LIBTPU)'

.PHONY: setup tpu-compiler demo test sweep lint test-newest test-versions
.PHONY: bench-machine bench bench-once bench-check bench-compare bench-report

setup: $(VENV)/installed

$(VENV)/installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(REQUIREMENTS)
ifeq ($(REFIMPL_REQUIRE_TPU_COMPILER),1)
	$(INSTALL_COMPILER)
else
	@$(INSTALL_COMPILER) > /dev/null 2>&1 || echo "The TPU compiler could not be installed, so" \
		"the checks that need it are skipped. 'make tpu-compiler' tries again and shows why."
endif
	touch $@

tpu-compiler: setup
	$(INSTALL_COMPILER)

demo: setup
	$(BIN)/python -m refimpl.demo

test: setup
	$(PYTEST)

sweep: setup
	$(PYTEST) -m sweep
	$(BIN)/python -m tests.sweeps.tracing
	$(BIN)/python -m tests.sweeps.lowering

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-newest:
	$(MAKE) test PYTHON=python3.12 VENV=.venv-newest REQUIREMENTS="-e '.[dev]'" LIBTPU=libtpu

test-versions: test test-newest

bench-machine: setup
	$(ASV) machine --yes --machine $(MACHINE) > /dev/null

bench: bench-machine
	$(ASV) run -m $(MACHINE) --python=same --show-stderr --set-commit-hash $$(git rev-parse HEAD) $(ARGS)

bench-once: bench-machine
	REFIMPL_BENCH_QUICK=1 $(ASV) run -m $(MACHINE) --python=same --show-stderr --quick --dry-run $(ARGS)

bench-check: setup
	$(BIN)/python -m bench.tpu.record --check
	$(BIN)/python -m bench.record --check

bench-compare: bench-machine
	$(ASV) continuous -m $(MACHINE) --show-stderr --factor 1.2 $(ARGS) HEAD~1 HEAD

bench-report: setup
	$(ASV) publish
	@echo "To see it in a browser: $(ASV) preview --browser"
