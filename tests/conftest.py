import collections
import contextlib
import functools
import gc
import os
import random

import chex
import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache
from support import devices

import jaxops

# So that several test processes can share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
gc.set_threshold(50_000)  # Tracing makes many objects, and few cycles.
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_traceback_in_locations_limit", 0)  # They slow each lowering and compile.
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
# A GPU's default rounds the inputs of a float32 product, which would blur every comparison.
jax.config.update("jax_default_matmul_precision", "highest")


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    """Marks all but a fixed quarter of each sweep as heavy."""
    sweeps = collections.defaultdict(list)
    for item in items:
        for marker in item.iter_markers("sweep"):
            sweeps[marker.args or item.function].append(item)
    for cases in sweeps.values():
        for case in random.Random(0).sample(cases, len(cases) * 3 // 4):
            case.add_marker("heavy")


@pytest.fixture(autouse=True, scope="session")
def compile_each_program_once(tmp_path_factory):
    """Many tests share a reference, and a rule added after a gradient clears JAX's own caches."""
    jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("programs")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    compilation_cache.reset_cache()  # Collection may have compiled, and found no cache.


@pytest.fixture(autouse=True, scope="module")
def quick_garbage_collections():
    """Or each would walk every imported library, and all that earlier modules left in caches."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def fresh_trace_counts():
    chex.clear_trace_counter()


@pytest.fixture(autouse=True)
def quick_compiles(request):
    """Skips LLVM's optimiser, which is slow, where the machine code is not the subject."""
    is_subject = request.path.stem in (
        "test_accuracy",
        "test_reference",
        "test_pad",
        "test_examples",
    )
    jax.config.update("jax_disable_most_optimizations", not is_subject)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(params=["auto", pytest.param("pure_callback", marks=pytest.mark.sweep("fallback"))])
def transport(request):
    return request.param


@pytest.fixture
def custom_op(transport):
    """`jaxops.custom_op`, once on each transport."""
    return functools.partial(jaxops.custom_op, transport=transport)


@pytest.fixture(params=["eager", "jit"])
def run(request):
    """Wraps a function to run without jit, and with it."""
    return jax.jit if request.param == "jit" else lambda fn: fn


@pytest.fixture
def make_mesh():
    """Makes a mesh of four devices, and sets it for the test."""
    with contextlib.ExitStack() as stack:

        def make(kind, shape=(4,), names=("i",)):
            types = (getattr(jax.sharding.AxisType, kind),) * len(names)
            mesh = jax.make_mesh(shape, names, types, devices=devices(4))
            stack.enter_context(jax.set_mesh(mesh))
            return mesh

        yield make


@pytest.fixture
def default_promotion():
    """JAX's own settings, for code that is written as a user would write it."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield
