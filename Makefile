# Each target sets up what it needs, in $(VENV).
PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
JAX ?= jax
TEST_EXTRAS ?= test,examples
CUDA ?= cuda13
# The test processes fill the cores, so more threads in each would only spin.
ONE_THREAD = OMP_NUM_THREADS=1 XLA_FLAGS="--xla_cpu_parallel_codegen_split_count=1 $$XLA_FLAGS"
PYTEST = $(ONE_THREAD) $(VENV)/bin/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal

# glibc otherwise returns large buffers to the system, and page faults swamp the kernels.
STEADY_MALLOC = MALLOC_ARENA_MAX=1 MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=8000000000

.PHONY: demo test test-heavy lint bench gpu gpu-check
.PRECIOUS: $(VENV)/installed-%

demo: $(VENV)/installed-examples
	$(VENV)/bin/python examples/denoise.py $(ARGS)

# Numba's optimiser, and importing Transformers, are left to test-heavy.
test: $(VENV)/installed-$(TEST_EXTRAS)
	NUMBA_OPT=0 $(PYTEST) -m 'not heavy' --ignore-glob='*/test_transformers.py' $(ARGS)

test-heavy: $(VENV)/installed-$(TEST_EXTRAS)
	$(PYTEST) -m heavy $(ARGS)

lint: $(VENV)/installed-lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

bench: $(VENV)/installed-bench
	PATH="$(abspath $(VENV))/bin:$$PATH" $(STEADY_MALLOC) $(VENV)/bin/python -m benchmarks $(ARGS)

# The benchmarks run even after a failed test.
gpu: ON_GPU = VENV=.venv-gpu JAX='jax[$(CUDA)]'
gpu:
	$(MAKE) gpu-check $(ON_GPU)
	$(MAKE) --keep-going test test-heavy bench $(ON_GPU)

gpu-check: $(VENV)/installed-$(TEST_EXTRAS)
	$(VENV)/bin/python -c 'import jax; print(jax.devices("gpu"))'

$(VENV)/installed-%: pyproject.toml | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install --quiet --editable '.[$*]' '$(JAX)'
	touch $@

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)
