PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

.PHONY: install demo lint quick test test-all bench bench-gpu gpu-kit

install: .venv/installed

.venv/installed: setup.cfg
	$(PYTHON) -m venv .venv
	"$(BIN)/pip" install --quiet --editable ".[mpich,report,export,test]"
	touch $@

.venv-peer/installed:
	$(PYTHON) -m venv .venv-peer
	.venv-peer/bin/pip install --quiet torch==2.13.0 numpy
	touch $@

demo: install
	rm -rf demo
	"$(BIN)/mpitrain" synth demo
	"$(BIN)/mpirun" -n 2 mpitrain train demo/config.yaml
	"$(BIN)/mpirun" -n 2 mpitrain eval demo/run demo/test

lint: install
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check --quiet .
	"$(BIN)/mypy"

# The tests that need no launcher, no training and no export.
quick: install
	"$(BIN)/pytest" --quiet --quick --numprocesses 2 --dist worksteal

# One worker more than two cores, since many tests wait for a timeout.
test: lint
	"$(BIN)/pytest" --quiet --numprocesses 3 --dist worksteal -m "not slow"

# Also the longest launches. Run it before a release.
test-all: test
	"$(BIN)/pytest" --quiet --numprocesses 2 --dist worksteal -m slow

# DATA is a data directory with audio. Without it, synthetic voices stand in.
# BASELINE is a checkout of another version, to compare with. ROUNDS=1 takes less than half the time.
# The slowed link needs a BASELINE, and root for its network namespaces.
ROUNDS ?= 3
bench: install .venv-peer/installed
	"$(BIN)/python" scripts/bench/step.py --rounds $(ROUNDS) $(if $(DATA),"$(DATA)") $(if $(BASELINE),--baseline "$(BASELINE)")
	"$(BIN)/python" scripts/bench/loading.py --rounds $(ROUNDS) $(if $(DATA),"$(DATA)")
	$(if $(BASELINE),"$(BIN)/python" scripts/bench/loading.py --rounds $(ROUNDS) $(if $(DATA),"$(DATA)") --baseline "$(BASELINE)")
	"$(BIN)/python" scripts/bench/sizes.py
	"$(BIN)/python" scripts/project_scaling.py --gpu --gbit 100
	$(if $(BASELINE),$(if $(filter 0,$(shell id -u)),"$(BIN)/python" scripts/bench/link.py "$(BASELINE)"))
	"$(BIN)/python" scripts/bench/index.py
	"$(BIN)/python" scripts/bench/cache.py
	"$(BIN)/python" scripts/bench/drawing.py
	"$(BIN)/python" scripts/bench/scoring.py
	"$(BIN)/python" scripts/bench/gallery.py
	"$(BIN)/python" scripts/bench/pairs.py
	$(if $(DATA),"$(BIN)/python" scripts/bench/extraction.py --rounds $(ROUNDS) "$(DATA)")

bench-gpu: install .venv-peer/installed
	"$(BIN)/pip" install --quiet --editable ".[cuda]"
	"$(BIN)/python" scripts/bench/gpu.py $(if $(DATA),"$(DATA)")

# For a GPU machine that has JAX and PyTorch, but no TensorFlow.
gpu-kit: install
	rm -rf build/gpu-kit
	"$(BIN)/python" scripts/bench/gpu_export.py build/gpu-kit
