PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
NEXT_PYTHON ?= python3.15
BIN := .venv/bin

.PHONY: demo test quick test-installed benchmark

demo: .venv/demo.installed
	$(BIN)/jupyter lab --notebook-dir=notebooks --LabApp.default_url=/lab/tree/tour.ipynb $(LAB_OPTIONS)

test: .venv/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest

quick: .venv/test.installed
	$(BIN)/pytest -n auto -m "not slow" tests

test-installed:
	tests/installed/run $(PYTHON) git
	tests/installed/run $(NEXT_PYTHON) wheel

benchmark: .venv/benchmark.installed
	$(BIN)/python -m benchmarks > .venv/performance.md
	mv .venv/performance.md docs/performance.md

.venv/pyvenv.cfg: .python-version
	@$(PYTHON) -c "" 2>/dev/null || { \
	    echo "$(PYTHON) was not found. Install Python $(PYTHON_VERSION) from https://www.python.org/downloads/"; \
	    echo "or with 'uv python install $(PYTHON_VERSION)', or pass its path: make PYTHON=/path/to/python"; \
	    exit 1; } >&2
	$(PYTHON) -m venv --clear .venv

.venv/%.installed: pyproject.toml .venv/pyvenv.cfg
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[all]" --group $*
	touch $@
