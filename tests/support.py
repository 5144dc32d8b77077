"""Small tools that many test files share."""

import contextlib
import os
import re
import subprocess
import sys
import threading

import jax
import numpy as np
import pytest

SECOND_ORDERS = [
    (jax.jacfwd, jax.jacrev),
    (jax.jacrev, jax.jacrev),
    (jax.jacrev, jax.jacfwd),
    (jax.jacfwd, jax.jacfwd),
]


def normal(*shape, dtype=np.float32, seed=0):
    """Seeded, uneven numbers, which differ with the shape."""
    rng = np.random.default_rng([seed, *shape])
    values = rng.standard_normal(shape)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * rng.standard_normal(shape)
    return np.asarray(values).astype(dtype)


def devices(count):
    """That many of the default platform's devices, or else of the CPU's, which has four."""
    return (jax.devices() if jax.device_count() >= count else jax.devices("cpu"))[:count]


def assert_close(actual, expected, tol=1e-5):
    """Two trees hold the same shapes and, to within `tol`, the same numbers."""
    actual, expected = jax.tree.leaves(actual), jax.tree.leaves(expected)
    for a, e in zip(actual, expected, strict=True):
        assert np.shape(a) == np.shape(e)
        wide = complex if np.iscomplexobj(a) or np.iscomplexobj(e) else float
        np.testing.assert_allclose(np.asarray(a, wide), np.asarray(e, wide), rtol=tol, atol=tol)


def value_and_grads(fn, *args):
    """The value of `fn`, and its gradients for uneven cotangents."""
    value, pullback = jax.vjp(fn, *args)
    return value, pullback(jax.tree.map(lambda y: normal(*y.shape, dtype=y.dtype, seed=7), value))


def assert_same_function(fn, reference, *args, wrap=jax.jit, tol=1e-5):
    actual = wrap(lambda *args: value_and_grads(fn, *args))(*args)
    assert_close(actual, jax.jit(lambda *args: value_and_grads(reference, *args))(*args), tol)


def derivatives(fn, *args):
    """The value of `fn`, and both modes of its derivative along uneven vectors."""
    tangents = jax.tree.map(lambda x: normal(*x.shape, dtype=x.dtype, seed=5), args)
    return value_and_grads(fn, *args), jax.jvp(fn, args, tangents)[1]


def assert_fails(fn, *args, match, raises):
    """`fn` raises `raises` with a message that matches: as itself, or from a compiled program.

    A program's error is JAX's own, and names the type in its text.
    """
    with pytest.raises(Exception, match=match) as caught:
        jax.block_until_ready(fn(*args))
    if not isinstance(caught.value, raises):
        assert isinstance(caught.value, jax.errors.JaxRuntimeError), caught.value
        names = "|".join(kind.__name__ for kind in np.atleast_1d(raises))
        assert re.search(rf"(?s)pass failed.*\b({names})\b", str(caught.value)), caught.value


def run_script(source, **environment):
    """Runs Python source in a new process, which must end by itself with status 0."""
    command, environment = [sys.executable, "-c", source], os.environ | environment
    done = subprocess.run(command, env=environment, timeout=120, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]


def within(seconds, fn):
    """`fn()`, or a failure where it would hang."""
    outcome = []

    def target():
        try:
            outcome.append((jax.block_until_ready(fn()), None))
        except Exception as error:
            outcome.append((None, error))

    thread = threading.Thread(target=target, daemon=True)
    thread.start()
    thread.join(seconds)
    assert outcome, "the call hung"
    value, error = outcome[0]
    if error is not None:
        raise error
    return value


@contextlib.contextmanager
def compilations():
    """A list that gains an entry each time XLA compiles."""
    events = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
