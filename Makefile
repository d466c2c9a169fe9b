PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
DEMO_READY := .venv/.demo-ready

# A real S3 server. It comes from conda-forge, through micromamba, and listens on loopback only.
MICROMAMBA ?= micromamba
SEAWEEDFS ?= build/seaweedfs/bin/weed
KILLS ?= 1000
SEAWEEDFS_IF_AT_HAND := $(if $(wildcard $(SEAWEEDFS))$(shell command -v $(MICROMAMBA)),$(SEAWEEDFS))

# The tests and the demo start many processes, and each would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-quick test-network test-slow test-versions test-pythons test-gpu test-hosts test-s3 lint docs bench bench-s3 soak

demo: $(DEMO_READY)
	$(BIN)/python examples/digits.py

test: $(READY)
	$(BIN)/python -m pytest -q -n 2

# The core's tests, which run in pytest's own process.
QUICK_TESTS := tests/cli tests/format tests/graph tests/kinds tests/load tests/foreign tests/loop/test_places.py \
	tests/run/test_run.py tests/run/test_needless.py tests/loader/test_same_samples.py tests/test_state.py \
	tests/test_check.py tests/test_compatibility.py tests/test_exactness.py tests/test_reports.py tests/test_testing.py

test-quick: $(READY)
	$(BIN)/python -m pytest -q -n 2 $(QUICK_TESTS)

test-network: $(READY)
	$(BIN)/python -m pytest -q -m network

test-slow: $(READY)
	$(BIN)/python -m pytest -q -n 2 -m slow

# With the torch that $(PYTHON) has, if it has the library's dependencies too.
test-gpu:
	if $(PYTHON) -c "from resumable import Run" 2>/dev/null; then $(PYTHON) -m tests.gpu; \
	else $(MAKE) $(DEMO_READY) && $(BIN)/python -m tests.gpu; fi

test-hosts: $(READY)
	$(BIN)/python -m pytest -q -s -m hosts tests/hosts

# The plug-ins under the oldest, a middle and the newest release of what they plug into. `make test-versions-oldest`
# runs one of the three. Each has its own environment, since what the newest brings along breaks the others.
VERSIONS_BIN = build/versions-$*/bin
VERSIONS_TESTS := tests/trainer tests/compat/test_transformers.py tests/lightning tests/compat/test_lightning.py
VERSIONS_oldest := transformers==4.57.1 accelerate==1.10.1 peft==0.17.1 lightning==2.5.0.post0 pytorch-lightning==2.5.0.post0
VERSIONS_middle := transformers==5.10.4 accelerate==1.13.0 peft==0.19.1 lightning==2.5.6 pytorch-lightning==2.5.6
VERSIONS_newest := --upgrade transformers accelerate peft lightning pytorch-lightning

test-versions: test-versions-oldest test-versions-middle test-versions-newest

test-versions-%:
	test -d $(VERSIONS_BIN) || $(PYTHON) -m venv build/versions-$*
	$(VERSIONS_BIN)/pip install --quiet --no-compile torch==2.13.0 -e . datasets hypothesis pytest tensorboard \
		torchdata "jsonargparse[signatures]<5" $(VERSIONS_$*)
	$(VERSIONS_BIN)/python -m pytest -q $(VERSIONS_TESTS)

# `loop` reads bytecode and frames, so its tests run on every Python. Each comes with a torch from conda-forge.
test-pythons: $(addprefix test-python-,3.10 3.11 3.12 3.13 3.14)

test-python-%: build/python-%/.ready
	build/python-$*/bin/python -m pytest -q tests/loop tests/kinds/test_gradients.py
	build/python-$*/bin/python -m pytest -q --noconftest tests/run/test_skipped.py tests/run/test_repeated.py

.PRECIOUS: build/python-%/.ready
build/python-%/.ready: pyproject.toml
	$(MICROMAMBA) create --yes --quiet --prefix $(abspath $(@D)) --override-channels -c conda-forge \
		python=$* pip "pytorch=*=cpu_generic*"
	$(@D)/bin/python -m pip install --quiet --no-compile -e . ipython pandas pytest
	touch $@

lint: docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

docs: $(READY)
	$(BIN)/mkdocs build

# SPEED holds the arguments of the speed benchmark, such as sections or `--page docs/benchmarks.md`.
bench: $(READY) $(SEAWEEDFS_IF_AT_HAND)
	SEAWEEDFS=$(SEAWEEDFS_IF_AT_HAND) $(BIN)/python -m benchmarks.speed $(SPEED)
	$(BIN)/python -m benchmarks.robustness

test-s3: $(READY) $(SEAWEEDFS)
	SEAWEEDFS=$(SEAWEEDFS) $(BIN)/python -m pytest -q tests/storage -k "s3 or network or upload or download"

bench-s3: $(READY) $(SEAWEEDFS)
	SEAWEEDFS=$(SEAWEEDFS) $(BIN)/python -m benchmarks.speed s3

soak: $(READY) $(SEAWEEDFS)
	SEAWEEDFS=$(SEAWEEDFS) $(BIN)/python -m benchmarks.soak --kills $(KILLS)

build/seaweedfs/bin/weed:
	@command -v $(MICROMAMBA) >/dev/null || { echo "Install micromamba, or pass SEAWEEDFS=/path/to/weed." >&2; exit 1; }
	$(MICROMAMBA) create --yes --quiet --prefix $(abspath build/seaweedfs) --override-channels -c conda-forge seaweedfs=4.18

# Compiling is much of an install, and pip does it on one core. Some packages hold files that do not compile.
# Of the folders that it leaves out, the tests import little.
$(READY): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile -r requirements-dev.txt
	$(BIN)/python -W ignore -m compileall -qq -j 0 -x '/(tests|testing|models|moto|google|azure)/' .venv/lib || true
	touch $@

# The demo imports a small part of torch, so compiling all of it ahead would only take time.
$(DEMO_READY): pyproject.toml requirements-demo.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile -r requirements-demo.txt
	touch $@
