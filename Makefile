# Every target sets up what it needs in $(VENV). Choose the Python with `make PYTHON=python3.12`.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# `make INSTALLER=uv` installs several times as fast, but does not read pip's configuration.
INSTALLER ?= pip
INSTALL_pip := $(BIN)/python -m pip install --quiet --no-compile
INSTALL_uv := $(INSTALL_pip) uv && $(BIN)/python -m uv pip install --quiet

# Only the modules that are used are compiled, when they are first imported.
unexport PYTHONDONTWRITEBYTECODE

# These run with XLA's default settings, as users' programs do. The rest compile faster without.
DEFAULT_COMPILER_TESTS := tests/test_lattice.py tests/test_crf.py tests/test_sampling.py
PYTEST := $(BIN)/python -m pytest --numprocesses=2

.PHONY: demo test test-fast-compiler test-default-compiler lint docs

demo: $(VENV)/demo.stamp
	$(BIN)/imagine demo

test: test-fast-compiler test-default-compiler

test-fast-compiler: $(VENV)/dev.stamp
	$(PYTEST) --dist=loadfile $(addprefix --ignore=,$(DEFAULT_COMPILER_TESTS))

# With `make --jobs`, the low priority makes these use the CPU time that the other tests leave idle.
test-default-compiler: $(VENV)/dev.stamp
	IMAGINE_TEST_DEFAULT_COMPILER=1 nice $(PYTEST) --dist=worksteal $(DEFAULT_COMPILER_TESTS)

lint: $(VENV)/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/dev.stamp
	$(BIN)/mkdocs build --strict

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/%.stamp: setup.cfg | $(BIN)/python
	$(INSTALL_$(INSTALLER)) --editable ".[$*]"
	touch $@
