PYTHON ?= python$(file <.python-version)
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt
# pip would compile on one core, and the libraries' own tests too. Some files are only templates.
COMPILE := $(BIN)/python -m compileall -qq -j 0 -x '/tests?/' .venv/lib || true

.PHONY: install install-dev test lint pytest demo docs benchmark format

install: .venv/installed
install-dev: .venv/installed-dev

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP) --editable ".[cpu,train]"
	$(COMPILE)
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP) --editable ".[cpu,train,transformers,ray,postgres,s3,dev]"
	$(COMPILE)
	touch $@ .venv/installed

test: install-dev
	$(MAKE) --no-print-directory --jobs 2 lint pytest

lint: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

pytest: install-dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder --cov

demo: install
	$(BIN)/polyvote demo

docs: install
	$(BIN)/python docs/generate.py

# DATA has train/ and test/, with class folders of 500 x 500 JPEGs.
benchmark: install-dev
	$(PIP) --editable ".[bench]"
	$(BIN)/python -m benchmarks "$(DATA)"

format: install-dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
