"""`check_op` passes what is right, and catches each planted fault."""

import itertools
from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import normal

import jaxops
from jaxops.testing import check_op

DIFFERENCES = "gradient against finite differences failed for the gradient of input"


def sine(custom_op, factor=1.0, narrow=False, **options):
    op = custom_op(lambda x: np.sin(x.astype(np.float32) if narrow else x), **options)
    op.def_backward(lambda grad, x: factor * grad * np.cos(x))
    return op


@pytest.mark.parametrize(
    ("dtype", "options", "factor"),
    [
        (np.float64, {}, 1.001),
        (np.float32, {"host_dtype": np.float64}, 0.999),
        (np.float32, {}, 1.01),
        (np.float32, {"narrow": True, "out_dtype": np.float32}, 1.01),
        (np.float32, {"narrow": True}, 0.99),
    ],
)
@pytest.mark.parametrize("shape", [(), (2, 3), (300,)])
@pytest.mark.sweep
def test_a_gradient_slightly_off(dtype, options, factor, shape, custom_op):
    with jax.enable_x64(dtype == np.float64):
        x = normal(*shape, dtype=dtype)
        check_op(sine(custom_op, **options), x)
        with pytest.raises(AssertionError, match=f"{DIFFERENCES} 0.*worst element is at"):
            check_op(sine(custom_op, factor, **options), x)


def test_names_the_input_and_the_element(custom_op):
    op = custom_op(lambda x, p, n, *, scale: scale * x * p["w"] * n)

    @op.def_backward
    def _(grad, x, p, n, scale):
        gw = scale * grad * x * n
        gw[..., 2] *= 1.05
        return scale * grad * p["w"] * n, {"w": gw}, None

    with pytest.raises(AssertionError, match=rf"{DIFFERENCES} 1\['w'\].*at \(2,\)"):
        check_op(op, normal(4), {"w": normal(4, seed=1)}, 3, scale=2)


def test_one_wrong_element_of_many(custom_op):
    op = custom_op(np.sin)
    op.def_backward(lambda grad, x: grad * np.cos(x) * (np.arange(500) != 499))
    with pytest.raises(AssertionError, match="along a random direction"):
        check_op(op, normal(500) / 4)


def test_a_transposed_gradient(custom_op):
    a = normal(3, 3)
    op = custom_op(lambda x: a @ x)
    op.def_backward(lambda grad: a @ grad)
    with pytest.raises(AssertionError, match=DIFFERENCES):
        check_op(op, normal(3))


def test_a_wrongly_conjugated_gradient(custom_op):
    op, z = custom_op(lambda z: z * z), normal(3, dtype=np.complex64)
    op.def_backward(lambda grad, z: 2 * z * grad)
    check_op(op, z)
    op.def_backward(lambda grad, z: 2 * z.conj() * grad)
    with pytest.raises(AssertionError, match=DIFFERENCES):
        check_op(op, z)


def test_a_vectorized_op_that_mixes_rows(custom_op):
    with pytest.raises(AssertionError, match="vmap over input 0 against a loop failed for result"):
        check_op(custom_op(lambda x: x - x.mean(), vectorized=True), normal(3))

    op = custom_op(lambda x: x - x.mean(-1, keepdims=True), vectorized=True)
    op.def_backward(
        lambda grad, x: (
            grad - (grad * x / x[..., :1].max() * x[..., :1] / x).mean(-1, keepdims=True)
        )
    )
    with pytest.raises(AssertionError, match="against a loop failed for the gradient"):
        check_op(op, abs(normal(3)))


@pytest.mark.parametrize(
    ("forward", "slope"), [(np.sin, np.cos), (lambda x: x + 1, np.ones_like), (np.abs, np.sign)]
)
def test_a_false_linear(forward, slope, custom_op):
    op = custom_op(lambda x: forward(x), linear="x")
    op.def_backward(lambda grad, x: grad * slope(x))
    with pytest.raises(AssertionError, match="not linear in the inputs"):
        check_op(op, abs(normal(3)))


def test_a_wrong_tangent(custom_op):
    op = sine(custom_op)
    op.def_tangent(lambda tangents, x: 1.01 * tangents[0] * np.cos(x))
    with pytest.raises(AssertionError, match="forward mode failed for the derivative in input 0"):
        check_op(op, normal(3))


def test_a_forward_that_is_not_repeatable(custom_op):
    calls = itertools.count()
    with pytest.raises(AssertionError, match="repeatability failed for result 0"):
        check_op(custom_op(lambda x: x + 1e-3 * next(calls)), normal(3))


def test_eager_against_jit():
    with pytest.raises(AssertionError, match="eager against jit"):
        check_op(lambda x: x + isinstance(x, jax.core.Tracer) * 1.0, normal(3))


@jax.custom_vjp
def reverse_only(x):
    return 2 * x


reverse_only.defvjp(lambda x: (2 * x, None), lambda _, grad: (2 * grad,))


@pytest.mark.parametrize(
    ("fn", "args"),
    [
        (reverse_only, [normal(3)]),
        (jnp.log, [np.array([1e-6, 1e-3, 1, 1e4], np.float32)]),
        (jax.nn.relu, [np.array([-1, -0.002, 0.003, 2], np.float32)]),
        (lambda x: jnp.sin(40 * x) + 1e3, [normal(3)]),
        (jnp.linalg.cholesky, [np.array([[2, 1], [1, 3]], np.float32)]),
        (jnp.argsort, [normal(3)]),
        (jnp.tanh, [normal(3).astype(jnp.bfloat16)]),
        (
            lambda x, key: x * jax.random.normal(key, x.shape, np.float32).astype(x.dtype),
            [normal(3), jax.random.key(0)],
        ),
        (lambda x: x * jax.random.normal(jax.random.key(0), x.shape, x.dtype), [normal(3)]),
        (jnp.cumsum, [normal(0)]),
    ],
)
@pytest.mark.sweep
def test_passes_plain_jax(fn, args):
    assert check_op(fn, *args) is None


def strict_log(x):
    if (x <= 0).any():
        raise ValueError("outside the domain")
    return np.log(x)


@pytest.mark.parametrize(
    ("fn", "args"),
    [
        (jnp.sin, (normal(4) + 1e4,)),
        (jax.nn.relu, (np.float32([-1e-3, 0.02]),)),
        (lambda x: jax.nn.softmax(x).sum(), (normal(5),)),
        (jax.nn.log_softmax, (np.float32([0.3, -np.inf, 1]),)),
        (jnp.pad, (normal(4), 1, "reflect")),
        (jnp.sum, (normal(2, 3), 1)),
        (lambda key, x: (jax.random.split(key), x * x), (jax.random.key(0), normal(2))),
    ],
)
@pytest.mark.sweep
def test_awkward_but_right(fn, args):
    check_op(fn, *args)


def test_an_op_that_raises_outside_its_domain():
    op = jaxops.custom_op(strict_log)
    op.def_backward(lambda grad, x: grad / x)
    check_op(op, np.float32([0.03, 1]))


def test_a_point_where_nothing_can_be_checked():
    with pytest.raises(AssertionError, match="not finite on both sides"):
        check_op(jnp.log, -abs(normal(3)))


def test_a_wrong_element_beside_a_far_larger_one():
    op = jaxops.custom_op(lambda x: x**3)
    op.def_backward(lambda grad, x: 3 * grad * x * x * [1, 1, 2])
    with pytest.raises(AssertionError, match=rf"{DIFFERENCES}.*at \(2,\)"):
        check_op(op, np.float32([100, 1, 0.5]))


def test_an_integer_op_that_mixes_rows():
    with pytest.raises(AssertionError, match="vmap over input 0"):
        check_op(jaxops.custom_op(lambda x: x.cumsum(0), vectorized=True), np.arange(4))


@pytest.mark.parametrize("error", [0, 0.02])
def test_second_derivatives(error):
    op = jaxops.custom_op(np.sin, signature="()->()")
    op.def_jacobian(lambda x: np.cos(x)).def_jacobian(lambda x: -np.sin(x) * (1 + error))
    with pytest.raises(AssertionError, match="second derivative") if error else nullcontext():
        check_op(op, normal(3))


@pytest.mark.parametrize("offset", [0, 0.1])
def test_a_residual_must_be_zero_at_the_solution(offset):
    op = jaxops.custom_op(np.sqrt, signature="()->()")
    op.def_implicit(lambda root, x: 1e6 * (root * root - x + offset))
    with pytest.raises(AssertionError, match="residual is not zero") if offset else nullcontext():
        check_op(op, 1 + abs(normal(3)))
