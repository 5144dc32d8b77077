# Each target sets up what it needs, in $(VENV).
PYTHON ?= python3
VENV ?= .venv
JAX ?= jax
TEST_EXTRAS ?= test,test-flax,test-torch

# glibc otherwise returns large buffers to the system, and page faults swamp the kernels.
STEADY_MALLOC = MALLOC_ARENA_MAX=1 MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=8000000000

.PHONY: demo test lint bench
.PRECIOUS: $(VENV)/installed-%

demo: $(VENV)/installed-examples
	$(VENV)/bin/python examples/denoise.py $(ARGS)

test: $(VENV)/installed-$(TEST_EXTRAS)
	$(VENV)/bin/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal $(ARGS)

lint: $(VENV)/installed-lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

bench: $(VENV)/installed-bench
	PATH="$(abspath $(VENV))/bin:$$PATH" $(STEADY_MALLOC) $(VENV)/bin/python -m benchmarks $(ARGS)

$(VENV)/installed-%: pyproject.toml | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install --quiet --editable '.[$*]' '$(JAX)'
	touch $@

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)
