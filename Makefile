PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OLDEST_TESTS := tests/driver/test_stepper.py tests/solvers/test_paper_algorithms.py \
	tests/experiments/files "tests/test_docs.py::test_python_examples_run[checkpoints]"

.PHONY: demo test test-oldest lint docs accelerator-check

demo: $(VENV)/plain
	$(BIN)/dsbo run hyperparameters --beside dsbo --out results/demo

test: $(VENV)/dev
	$(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder

# GPU images have Python 3.12 and JAX 0.11.2, and run the checkout without installing it.
test-oldest: .venv-oldest/dependencies
	.venv-oldest/bin/python -m compileall -q dsbo_jax benchmarks tests
	.venv-oldest/bin/pytest -q -n 2 $(OLDEST_TESTS)

lint: $(VENV)/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/dev
	$(BIN)/mkdocs build --strict

# Installs nothing: it uses the packages that $(PYTHON) already has.
accelerator-check:
	$(PYTHON) -m benchmarks.accelerator

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/plain: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

.venv-oldest/bin/pip:
	python3.12 -m venv .venv-oldest

.venv-oldest/dependencies: pyproject.toml | .venv-oldest/bin/pip
	.venv-oldest/bin/python -c 'import tomllib; p = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
		print(*p["dependencies"], *p["optional-dependencies"]["checkpoint"], sep="\n")' > $@.txt
	.venv-oldest/bin/pip install --quiet -r $@.txt jax==0.11.2 jaxlib==0.11.2 hypothesis pytest pytest-xdist
	touch $@
