PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
DEMO_READY := .venv/.demo-ready

.PHONY: demo test test-network test-slow lint docs bench

demo: $(DEMO_READY)
	$(BIN)/python examples/digits.py

test: $(READY)
	$(BIN)/python -m pytest -q -n 2

test-network: $(READY)
	$(BIN)/python -m pytest -q -m network

test-slow: $(READY)
	$(BIN)/python -m pytest -q -n 2 -m slow

lint: docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

docs: $(READY)
	$(BIN)/mkdocs build

bench: $(READY)
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.robustness

$(READY): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements-dev.txt
	touch $@

# The demo imports a small part of torch, so compiling all of it ahead would only take time.
$(DEMO_READY): pyproject.toml requirements-demo.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile -r requirements-demo.txt
	touch $@
