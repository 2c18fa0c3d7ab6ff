PYTHON ?= python$(file <.python-version)
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt
# pip would compile on one core, and the libraries' own tests too. Some files are only templates.
COMPILE := $(BIN)/python -m compileall -qq -j 0 -x '/tests?/' .venv/lib || true

.PHONY: install install-dev test lint pytest demo docs benchmark format images check-images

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

BUILDER ?= $(firstword $(foreach tool,docker podman buildah,$(shell $(tool) info >/dev/null 2>&1 && echo $(tool))))
IMAGES ?= cpu cpu-train gpu

# In their own format, Podman and Buildah would drop the health check.
images:
	$(if $(BUILDER),,$(error Building images needs a working Docker, Podman or Buildah))
	for target in $(IMAGES); do \
		BUILDAH_FORMAT=docker BUILDAH_LAYERS=true \
		$(BUILDER) build $(BUILD_FLAGS) --target $$target --tag polyvote:$$target . || exit; \
	done

check-images: install-dev images
	BUILDER=$(BUILDER) $(BIN)/pytest tests/check_images.py

format: install-dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
