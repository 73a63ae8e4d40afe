PYTHON ?= python3
VENV ?= .venv
REQUIREMENTS ?= -r requirements-dev.txt
LIBTPU ?= libtpu==0.0.42.1
MACHINE ?= $(shell $(BIN)/python -m bench.machine)
PCI ?= /sys/bus/pci/devices
# Not empty on a TPU VM: Google's vendor ID, with the device ID of a v2 to a v7.
TPU ?= $(shell grep -Els 'v00001AE0d000000(27|5E|62|63|6F|76)' $(PCI)/*/modalias)
BIN := $(VENV)/bin
ASV := $(BIN)/asv
# A TPU serves one process at a time, and the suite wants many, with float64 and eight devices.
ON_CPU := JAX_PLATFORMS=cpu
ON_TPU := JAX_PLATFORMS=tpu,cpu
# The suite's programs are tiny, so two workers of one thread each beat one of two.
PYTEST = $(ON_CPU) OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal
SWEEP = $(ON_CPU) $(BIN)/python -m
SWEEPS := $(addprefix sweep-,tests census tracing lowering planning second_order dtypes fuzzer)
OLDEST := torch==2.11.0 jax==0.10.2 jaxlib==0.10.2 transformers==5.27.1
# PyPI's torchvision doesn't import beside the pinned build of torch.
VISION := .venv-vision
# libtpu stays off the import path: loaded by a plain jax.devices(), it looks for a cloud server.
INSTALL_COMPILER := $(BIN)/pip install --quiet --upgrade --no-deps --target $(VENV)/libtpu '$(LIBTPU)'

.PHONY: setup tpu-compiler demo test sweep lint test-oldest test-newest test-versions
.PHONY: test-vision sweep-vision bench-vision $(SWEEPS)
.PHONY: bench-machine bench bench-once bench-check bench-compare bench-report bench-history

setup: $(VENV)/installed

$(VENV)/installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(REQUIREMENTS)
	$(if $(TPU),$(BIN)/pip install --quiet -e '.[tpu]')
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
	$(if $(TPU),$(ON_TPU) $(BIN)/pytest tests/frontends/test_straight_programs.py)

sweep: $(SWEEPS)

sweep-census: setup
	$(SWEEP) tests.census

sweep-tests: setup
	$(PYTEST) -m sweep

sweep-tracing sweep-lowering sweep-planning sweep-fuzzer: setup
	$(SWEEP) tests.sweeps.$(@:sweep-%=%)

sweep-second_order sweep-dtypes: setup
	$(SWEEP) tests.sweeps.spot_checks --check $(@:sweep-%=%)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-oldest:
	$(MAKE) test PYTHON=python3.13 VENV=.venv-oldest REQUIREMENTS="$(OLDEST) -e '.[dev]'"

test-newest:
	$(MAKE) test PYTHON=python3.12 VENV=.venv-newest REQUIREMENTS="-e '.[dev]'" LIBTPU=libtpu

$(VISION)/installed: pyproject.toml requirements-vision.txt
	$(PYTHON) -m venv $(VISION)
	$(VISION)/bin/pip install --quiet -r requirements-vision.txt
	touch $@

test-vision sweep-vision bench-vision: BIN := $(VISION)/bin

test-vision: $(VISION)/installed
	$(PYTEST) tests/vision

sweep-vision: $(VISION)/installed
	$(PYTEST) tests/vision -m sweep

bench-vision: $(VISION)/installed
	$(ON_CPU) $(BIN)/python -m bench.vision_ops
	$(ON_CPU) $(BIN)/python -m bench.detectors

test-versions: test test-oldest test-newest

bench-machine: setup
	$(ASV) machine --yes --machine '$(MACHINE)' > /dev/null

bench: bench-machine
	$(ASV) run -m '$(MACHINE)' --show-stderr --set-commit-hash $$(git rev-parse HEAD) $(ARGS)

bench-once: bench-machine
	REFIMPL_BENCH_QUICK=1 $(ASV) run -m '$(MACHINE)' --show-stderr --quick --dry-run $(ARGS)

bench-check: setup
	$(ON_CPU) $(BIN)/python -m bench.tpu.record --check
	$(ON_CPU) $(BIN)/python -m bench.record --check

bench-compare: bench-machine
	$(BIN)/python -m bench.compare --machine '$(MACHINE)' $(ARGS)

# A quick run leaves its own, shorter, list of benchmarks, and asv publishes only those on the list.
bench-report: bench-machine
	$(ASV) run -m '$(MACHINE)' --bench just-discover
	$(ASV) publish
	@echo "To see it in a browser: $(ASV) preview --browser"

# A benchmark that fails also fails this, once the others' results are saved and reported.
bench-history:
	$(MAKE) bench; status=$$?; .ci/save-results && $(MAKE) bench-report && exit $$status
