"""The criteria's `axis` and `where`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from support import assert_close, assert_same_function, normal, value_and_grads

import jaxops

CRITERIA = {
    "abs": (lambda x, t, b, **options: jaxops.abs_criterion(x, t, **options), lambda d, b: abs(d)),
    "mse": (lambda x, t, b, **options: jaxops.mse_criterion(x, t, **options), lambda d, b: d * d),
    "smooth_l1": (
        lambda x, t, b, **options: jaxops.smooth_l1_criterion(x, t, beta=b, **options),
        lambda d, b: jnp.where(abs(d) < b, 0.5 * d * d / b, abs(d) - 0.5 * b),
    ),
}
X, TARGET, BETA = normal(4, 3, 5), normal(4, 3, 5, seed=1), np.float32(0.8)
MASK = normal(4, 3, 5, seed=2) > -0.5
MASK[1] = False


@pytest.fixture(params=CRITERIA)
def criterion(request):
    return CRITERIA[request.param][0]


@pytest.mark.parametrize("name", CRITERIA)
@pytest.mark.parametrize(
    ("axis", "where", "size_average"),
    [
        (-1, None, True),
        ((), None, True),
        ([2, 0], None, False),
        (None, MASK, True),
        ((), MASK, True),
        ((1, 2), MASK, True),
        (1, MASK, False),
        ((0, 2), MASK[0, :, :1], True),
        (None, MASK[0, 0], True),
        (0, True, True),
    ],
)
@pytest.mark.sweep
def test_as_jnp_mean_but_for_the_masked_nans(name, axis, where, size_average):
    op, loss = CRITERIA[name]
    kept = np.broadcast_to(True if where is None else where, X.shape)

    def with_nans(x, t, b):
        x, t = x + np.where(kept, 0, np.float32("inf")), t + np.where(kept, 0, np.float32("nan"))
        return op(x, t, b, axis=axis, where=where, size_average=size_average)

    def reference(x, t, b):
        axes = tuple(axis) if isinstance(axis, list) else axis
        count = np.maximum(kept.sum(axes), 1).astype(np.float32) if size_average else 1
        return jnp.sum(loss(x - t, b), axis, where=kept) / count

    assert_same_function(with_nans, reference, X, TARGET, BETA)


def test_a_masked_element_stops_an_infinite_cotangent(criterion):
    def root_of_means(*args):
        return jnp.sqrt(criterion(*args, axis=(1, 2), where=MASK)).sum()

    gradients = jax.jit(jax.grad(root_of_means, (0, 1, 2)))(X, TARGET, BETA)
    assert all(np.isfinite(gradient).all() for gradient in gradients)
    np.testing.assert_array_equal(gradients[0] != 0, MASK)


def test_a_traced_mask_under_vmap_and_both_modes():
    def ours(x, t):
        return jaxops.mse_criterion(x, t, where=~jnp.isnan(t))

    def reference(x, t):
        return jnp.mean((x - jnp.nan_to_num(t)) ** 2, where=~jnp.isnan(t))

    target = np.where(MASK, TARGET, np.float32("nan"))[2:]
    actual, expected = (
        jax.jit(jax.vmap(lambda *a, f=f: (jax.jacfwd(f)(*a), jax.hessian(f)(*a))))(X[2:], target)
        for f in (ours, reference)
    )
    assert_close(actual, expected)


@pytest.mark.parametrize("name", ["abs", "smooth_l1"])
def test_a_nan_that_is_masked_afterwards(name):
    target = np.where(MASK, TARGET, np.float32("nan"))
    op, loss = CRITERIA[name]
    assert_same_function(
        lambda x, b: jnp.where(MASK, op(x, target, b, axis=()), 0),
        lambda x, b: jnp.where(MASK, loss(x - TARGET, b), 0),
        X,
        BETA,
    )


def test_half_precision_is_counted_in_float32():
    x = jnp.full((2, 70_000), 2, jnp.float16)
    mean = jaxops.mse_criterion(x, 0 * x, axis=1, where=x > 0)
    assert (mean.tolist(), mean.dtype) == ([4, 4], jnp.float16)


@pytest.mark.parametrize("axis", [None, 0, (1, 2), ()])
@pytest.mark.parametrize("mask_spec", [P(), P("i")])
def test_a_mask_on_an_explicit_mesh(axis, mask_spec, make_mesh):
    def squares(where, x, t):
        return (jaxops.mse_criterion(x, t, axis=axis, where=where) ** 2).sum()

    step = jax.jit(lambda where, *args: value_and_grads(functools.partial(squares, where), *args))
    expected = step(MASK, X, TARGET)
    make_mesh("Explicit")
    assert_close(step(*jax.device_put((MASK, X, TARGET), (mask_spec, P("i"), P("i")))), expected)


def test_a_broadcast_mask_with_a_symbolic_batch():
    mean = jax.jit(jax.value_and_grad(functools.partial(jaxops.abs_criterion, where=MASK[0])))
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 3, 5"), np.float32)
    expected = jax.value_and_grad(lambda x: jnp.mean(abs(x - TARGET), where=MASK[:1]))(X)
    assert_close(jax.export.export(mean)(spec, spec).call(X, TARGET), expected)
