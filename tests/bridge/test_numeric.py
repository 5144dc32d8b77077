"""`def_numeric_gradient`."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate
import scipy.optimize
from support import assert_close, assert_fails, derivatives, normal

import jaxops


def slopes(fn, x, step=None, **options):
    op = jaxops.custom_op(fn, **options).def_numeric_gradient(step)
    return jax.vmap(jax.jacfwd(op))(np.float32(x))


@pytest.mark.parametrize("vectorized", [False, True])
def test_both_modes_with_complex_numbers(vectorized, custom_op, run):
    def f(np, a, z):
        return np.sin(a[..., ::-1]) * z.real, z * z.conj() * z

    op = custom_op(
        lambda a, z: f(np, a, z),
        out_dtype=(np.float32, np.complex64),
        host_dtype=np.float64,
        vectorized=vectorized,
    ).def_numeric_gradient()
    args = normal(2, 3), normal(2, 3, dtype=np.complex64)
    expected = derivatives(lambda a, z: f(jnp, a, z), *args)
    assert_close(run(lambda *args: derivatives(jax.vmap(op), *args))(*args), expected)


@pytest.mark.parametrize(("host_dtype", "tol"), [(None, 1e-3), (np.float64, 1e-6)])
@pytest.mark.parametrize(
    ("fn", "slope", "x"),
    [
        (np.log, np.reciprocal, [1e-7, 1e-4, 0.03, 1, 30, 1e5, 1e6]),
        (np.exp, np.exp, [0, 1e-30, 1e-7, 1e-4, 0.03]),
        (np.sin, np.cos, [10, 100, 1000, 1e-5]),
    ],
)
def test_at_any_scale(fn, slope, x, host_dtype, tol):
    expected = slope(np.float32(x).astype(float))
    np.testing.assert_allclose(slopes(fn, x, host_dtype=host_dtype), expected, rtol=tol)


def bisected(p):
    return scipy.optimize.bisect(lambda x: x**3 - p, 0, 9, xtol=1e-5)


def decayed(rate):
    return scipy.integrate.solve_ivp(lambda t, y: -rate * y, (0, 1), [1.0], rtol=1e-5).y[0, -1]


@pytest.mark.parametrize(
    ("fn", "slope", "host_dtype"),
    [
        (lambda x: np.round(np.exp(x), 4), np.exp, float),
        (lambda x: float(f"{np.exp(x):.5e}"), np.exp, float),
        (lambda x: np.exp(x.astype(np.float32)), np.exp, float),
        (lambda x: np.exp(x) + 1e-6 * np.sin(1e12 * x), np.exp, float),
        (lambda x: x + np.float32(1e4), np.ones_like, None),
        (bisected, lambda p: p ** (-2 / 3) / 3, float),
        (decayed, lambda rate: -np.exp(-rate), float),
    ],
)
def test_rounded_and_iterative_results(fn, slope, host_dtype):
    x = np.linspace(0.7, 2.3, 9, dtype=np.float32)
    np.testing.assert_allclose(slopes(fn, x, host_dtype=host_dtype), slope(x), rtol=1e-2)


def test_a_fast_wave_in_single_precision():
    x = np.linspace(3, 6, 25, dtype=np.float32)
    expected = 200 * np.cos(200 * x.astype(float))
    np.testing.assert_allclose(slopes(lambda x: np.sin(200 * x), x), expected, atol=2)


@pytest.mark.parametrize("host_dtype", [None, np.float64])
@pytest.mark.parametrize(
    ("fn", "x"),
    [
        (lambda x: np.maximum(x, 0), [-1, -1e-3, -1e-6]),
        (lambda x: x - np.clip(x, -0.1, 0.1), [0, 0.05]),
        (lambda x: np.cos(x - 1) + 5, [1]),
        (lambda x: x**3, [0]),
        (lambda x: (x + 0.3) - x, [0.7, 1.9]),
    ],
)
def test_a_true_zero_is_not_refused(fn, x, host_dtype):
    np.testing.assert_allclose(slopes(fn, x, host_dtype=host_dtype), 0, atol=1e-4)


def test_a_rounded_result_beside_an_exact_one():
    found = slopes(lambda x: [x[0], np.round(np.exp(x[1]), 4)], [[1, 1.3]], host_dtype=float)
    np.testing.assert_allclose(found[0], np.diag([1, np.exp(1.3)]), rtol=1e-2)


@pytest.mark.parametrize("step", [None, 1e-4])
@pytest.mark.parametrize("sqrt", [math.sqrt, lambda x: np.sqrt(x) if x >= 0 else np.nan])
def test_one_sided_at_an_edge(sqrt, step):
    found = slopes(lambda x: np.exp(x) + 0 * sqrt(x * (1 - x)), [0, 1], step, host_dtype=float)
    assert_close(found, np.exp([0, 1]))


def test_a_given_step_is_absolute():
    assert_close(
        slopes(lambda x: x**3, [1, 100], 0.5, host_dtype=float), np.array([3.25, 30000.25])
    )
    assert_fails(slopes, np.sin, [1e6], 1e-4, match="step=0.0001 is too small", raises=ValueError)
    with pytest.raises(ValueError, match="step=0 must be a positive"):
        jaxops.custom_op(np.sin).def_numeric_gradient(0)


@pytest.mark.parametrize(
    ("fn", "x"),
    [
        (lambda x: np.round(np.exp(x)), 1.3),
        (lambda x: np.round(1e7 + x), 1),
        (lambda x: np.float32(1e7 + x), 1),
        (math.sqrt, 0),
    ],
)
def test_where_no_step_will_do(fn, x):
    with pytest.raises(ValueError, match=r"no step gives a reliable slope at `x` = .*step="):
        slopes(fn, [x], host_dtype=float)


def test_few_calls_once_for_a_linearisation_and_side_by_side(custom_op, run):
    barrier, calls = threading.Barrier(2, timeout=20), []

    def fn(x):
        calls.append(barrier.wait() if is_moved(x) else None)
        return np.exp(x).sum()

    def is_moved(point):
        return (point != x).any()

    x = np.float32([0.5, 1, 2, 3])
    with ThreadPoolExecutor(2) as pool:
        op = custom_op(fn, signature="(n)->()", host_dtype=float, executor=pool, thread_safe=True)
        op.def_numeric_gradient()
        products = run(lambda x: jax.lax.map(jax.linearize(op, x)[1], jnp.eye(4)))
        assert_close(products(x), np.exp(x))
    assert len(calls) <= 1 + 4 * 5
