# Any Python with pip. It only installs uv, which then finds or downloads the version in .python-version.
PYTHON ?= python3
UV := $(or $(shell command -v uv),.uv/bin/uv)
PYTHON_VERSION := $(shell cat .python-version)
BIN := .venv/bin
# The version is in the marker's name, so that an environment of another Python is replaced.
CREATED := .venv/created-$(PYTHON_VERSION)
INSTALLED := .venv/installed

.PHONY: install demo test test-slow lint

install: $(INSTALLED)

# Runs outside the checkout, where pyenv would refuse a .python-version that it has not installed.
.uv/bin/uv:
	cd / && $(PYTHON) -m pip install --quiet --upgrade --only-binary :all: --target "$(CURDIR)/.uv" uv

$(CREATED): | $(UV)
	$(UV) venv --quiet --clear --seed --python $(PYTHON_VERSION) .venv
	touch $@

$(INSTALLED): $(CREATED) setup.py constraints.txt | $(UV)
	$(UV) pip install --quiet --python .venv --compile-bytecode --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/python -m trainer.demo

test: install
	$(BIN)/python -m pytest -m 'not slow'

test-slow: install
	$(BIN)/python -m pytest -m slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
