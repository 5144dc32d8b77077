"""Pooling against `lax.reduce_window`, on seeded random arguments that reach the tuned forms."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import assert_close, assert_same_function, normal, value_and_grads

import jaxops


def reduce(x, start, operation, window, strides, padding):
    batch = (1,) * (x.ndim - len(window) - 1)
    if not isinstance(padding, str):
        padding = [(0, 0)] * len(batch) + list(padding) + [(0, 0)]
    return lax.reduce_window(
        x, start, operation, (*batch, *window, 1), (*batch, *strides, 1), padding
    )


def maximum(x, *window):
    return reduce(x, -np.inf, lax.max, *window)


def mean(x, window, strides, padding, count_include_pad=True):
    sums, counts = (
        reduce(y, 0.0, lax.add, window, strides, padding) for y in (x, jnp.ones_like(x))
    )
    return sums / (np.prod(window).item() if count_include_pad else counts)


def random_case(seed):
    rng, rank = np.random.default_rng(seed), 1 + seed % 3
    window = tuple(rng.integers(1, (20, 8, 4)[rank - 1], rank, endpoint=True).tolist())
    strides = tuple(rng.integers(1, 4, rank, endpoint=True).tolist())
    pairs = [tuple(rng.integers(0, (width + 1) // 2, 2).tolist()) for width in window]
    shape = [*(2, 1)[: seed // 3 % 3], *rng.integers(0, 4, rank) + (400, 20, 8)[rank - 1], 3]
    # Few distinct values, so that most windows have a tie.
    x = rng.integers(-2, 3, shape).astype(np.float32)
    return x, (window, strides, ["VALID", "SAME", pairs, pairs][seed % 4])


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.sweep
def test_max_pool_with_ties_and_infinities(seed):
    x, window = random_case(seed)
    x[x == 2] = np.inf if seed % 2 else 2
    ours = lambda x: jaxops.max_pool(x, *window)  # noqa: E731
    assert_same_function(ours, lambda x: maximum(x, *window), x)
    tangent, cotangent = normal(*x.shape), normal(*jax.eval_shape(ours, x).shape)
    pushed, (pulled,) = jax.jit(
        lambda x: (jax.jvp(ours, [x], [tangent])[1], jax.vjp(ours, x)[1](cotangent))
    )(x)
    assert_close(np.vdot(np.float64(pushed), cotangent), np.vdot(np.float64(pulled), tangent), 1e-4)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.sweep
def test_avg_pool(seed):
    x, window = random_case(seed)
    ours, theirs = (lambda x, f=f: f(x, *window, seed % 2 == 0) for f in (jaxops.avg_pool, mean))
    assert_same_function(ours, theirs, x + normal(*x.shape))


@pytest.mark.parametrize("on_a_mesh", [False, True])
@pytest.mark.parametrize(
    ("size", "stride"),
    [((2, 2), (2, 2)), ((1, 30), (1, 30)), ((20, 60), (1, 1)), ((3, 40), (1, 5))],
)
def test_a_maximum_keeps_a_nan_in_any_window(size, stride, on_a_mesh, make_mesh):
    """XLA hands windows that tile a large array to a library, which has its own maximum."""
    x, window = normal(4, 20, 60, 4), (size, stride, "VALID")
    x[1, 4, 5, 2], x[2, 0, 0, 0], x[2, 0, 1, 0] = np.nan, np.inf, -np.inf
    has_nan = np.asarray(mean(np.float32(np.isnan(x)), *window)) > 0
    expected = np.where(has_nan, np.nan, maximum(x, *window))
    if on_a_mesh:
        make_mesh("Auto")
        x = jax.device_put(x, jax.P("i"))
    np.testing.assert_array_equal(jax.jit(lambda x: jaxops.max_pool(x, *window))(x), expected)


@pytest.mark.parametrize("pool", [jaxops.max_pool, jaxops.avg_pool])
def test_a_nan_reaches_only_its_windows(pool):
    x, window = normal(2, 20, 20, 3), ((3, 3), (2, 2), "SAME")
    x[1, 4, 5, 2] = np.nan
    y, pullback = jax.vjp(lambda x: pool(x, *window), x)
    np.testing.assert_array_equal(np.isnan(y), mean(np.float32(np.isnan(x)), *window) > 0)
    (gradient,) = pullback(jnp.zeros_like(y).at[0, 2, 2, 0].set(np.inf))
    assert np.isinf(gradient).sum() == (1 if pool is jaxops.max_pool else 9)
    assert not np.isnan(gradient).any()


def test_half_precision_is_summed_in_single():
    x = jnp.full((1, 40, 40, 2), 60000, jnp.float16)
    assert (jaxops.avg_pool(x, (20, 20), (20, 20)) == x[0, 0, 0, 0]).all()


def test_integers_empty_batches_and_default_strides():
    x = np.arange(12, dtype=np.int32).reshape(6, 2)
    np.testing.assert_array_equal(jaxops.max_pool(-x, (2,)), -x[:-1])
    assert_close(jaxops.avg_pool(x, [2]), x[:-1] + 1)
    for pool in (jaxops.max_pool, jaxops.avg_pool):
        y, (gradient,) = value_and_grads(
            functools.partial(pool, window_shape=(2, 2)), normal(0, 5, 5, 3)
        )
        assert (y.shape, gradient.shape) == ((0, 4, 4, 3), (0, 5, 5, 3))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((2,), "`window_shape` is 2. Pass positive integers"),
        (((2, 2), (0, 1)), "`strides` is"),
        (((2, 2), (2,)), "an axis for each entry"),
        (((2, 2, 2),), "one for channels"),
        (((2, 2), None, (1, 1)), r"2 \(low, high\) pairs"),
    ],
)
def test_a_bad_argument(arguments, message):
    with pytest.raises(ValueError, match=f"max_pool: .*{message}"):
        jaxops.max_pool(normal(4, 4, 3), *arguments)
