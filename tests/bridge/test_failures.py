"""`nan_on`, and the batch index of any other error."""

import logging
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from support import assert_close, assert_fails

import jaxops

X, GOOD = np.float32([4, -1, 9, -3]), np.array([True, False, True, False])


def root(x, w, *, ctx):
    if x < 0:
        raise ArithmeticError("negative")
    ctx.root = np.sqrt(x)
    return w * ctx.root, 7


def checked(x):
    assert x >= 0, "a rule ran after a failed forward"
    return x


def host_rules(op, custom_op):
    op.def_backward(lambda g, x, w, ctx: (g[0] * w / 2 / ctx.root, g[0] * np.sqrt(checked(x))))
    op.def_tangent(lambda t, x, w: (t[0] * w / 2 / np.sqrt(checked(x)) + t[1] * np.sqrt(x), None))


def traced(op, custom_op):
    sqrt = custom_op(lambda x: np.sqrt(checked(x)))
    sqrt.def_backward(lambda grad, output: grad / 2 / output, traced=True)
    op.def_backward(lambda g, x, w: (g[0] * w / 2 / sqrt(x), g[0] * sqrt(x)), traced=True)


def jacobian(op, custom_op):
    rule = op.def_jacobian(lambda x, w: ((w / 2 / np.sqrt(checked(x)), np.sqrt(x)), None))
    rule.def_numeric_gradient()


def implicit(op, custom_op):
    op.def_implicit(lambda y, x, w: (y[0] ** 2 - w * w * x, None))


def solve(op, custom_op):
    implicit(op, custom_op)
    op.def_solve(lambda rhs, x, w: (rhs[0] / 2 / w / np.sqrt(checked(x)), None))


def numeric(op, custom_op):
    op.def_numeric_gradient()


def make(add_rules, custom_op, **options):
    op = custom_op(
        root,
        signature="(),()->(),()",
        out_dtype=(None, np.int32),
        nan_on=(KeyError, ArithmeticError),
        host_dtype=np.float64,
        **options,
    )
    add_rules(op, custom_op)
    return op


def masked_loss(op):
    return lambda x, w: jnp.sum(jnp.where(GOOD, op(x, w)[0], 0) ** 3)


def reference(x, w):
    return (w * jnp.sqrt(abs(x)),)


@pytest.mark.parametrize("add_rules", [host_rules, traced, jacobian, implicit, solve, numeric])
@pytest.mark.sweep
def test_only_the_failed_elements_get_nan(add_rules, custom_op, run):
    op = make(add_rules, custom_op)

    def everything(x, w):
        def value(x, w):
            return op(x, w)[0]

        return (
            op(x, w),
            jax.vmap(jax.grad(value), (0, None))(x, w),
            jax.grad(lambda w: value(x, w).sum())(w),
            jax.jvp(lambda x: value(x, w), (x,), (np.float32([1, 1, 1, 0]),))[1],
            jax.grad(masked_loss(op), (0, 1))(x, w),
        )

    nan = np.nan
    expected = (
        (np.array([4, nan, 6, nan]), np.array([7, 0, 7, 0])),
        np.array([1 / 2, nan, 1 / 3, nan]),
        nan,
        np.array([1 / 2, nan, 1 / 3, 0]),
        jax.grad(masked_loss(reference), (0, 1))(X, 2.0),
    )
    assert_close(run(everything)(X, 2.0), expected)


@pytest.mark.parametrize("add_rules", [traced, jacobian, implicit, solve])
@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
@pytest.mark.sweep
def test_a_masked_failure_leaves_the_hessian_finite(add_rules, outer):
    op = make(add_rules, jaxops.custom_op)
    actual, expected = (
        jax.jit(outer(jax.grad(masked_loss(f), (0, 1)), (0, 1)))(X, 2.0) for f in (op, reference)
    )
    assert_close(actual, expected, 1e-4)


@pytest.mark.parametrize("rule", ["backward", "jacobian"])
def test_a_rule_that_fails(rule, custom_op, run):
    def slope(x):
        return 2 * x if x > 0 else {}["missing"]

    op = custom_op(lambda x: x * x, nan_on=KeyError, signature="()->()")
    if rule == "backward":
        op.def_backward(lambda grad, x: grad * slope(x))
    else:
        op.def_jacobian(slope)
    gradient = run(lambda x: jax.vjp(op, x)[1](np.float32([1, 1, 1, 0])))(X)
    assert_close(gradient, np.array([8, np.nan, 18, 0]))


def test_with_vectorized_the_unit_is_the_call(custom_op, run, caplog):
    op = custom_op(np.linalg.cholesky, vectorized=True, nan_on=np.linalg.LinAlgError)
    with caplog.at_level(logging.DEBUG, "jaxops"):
        assert np.isnan(run(jax.vmap(op))(X[:, None, None])).all()
    assert "cholesky: forward pass gives NaN for LinAlgError" in caplog.text


@pytest.mark.parametrize("kind", ["Explicit", "Auto"])
def test_on_a_mesh_and_a_pool(kind, custom_op, make_mesh):
    expected = jax.grad(masked_loss(reference), (0, 1))(X, 2.0)
    make_mesh(kind)
    with ThreadPoolExecutor(2) as pool:
        op = make(host_rules, custom_op, executor=pool, thread_safe=True)
        gradient = jax.jit(jax.grad(jax.checkpoint(masked_loss(op)), (0, 1)))
        assert_close(gradient(jax.device_put(X, P("i")), 2.0), expected)


def test_the_bridges_own_errors_are_not_hidden(custom_op, run):
    op = custom_op(lambda x: x[:1], nan_on=ValueError)
    assert_fails(run(op), X, match=r"shape \(1,\), not \(4,\)", raises=ValueError)


def test_in_numba(run):
    numba = pytest.importorskip("numba")

    @jaxops.custom_op(nan_on=ValueError, signature="()->()")
    @numba.njit
    def op(x):
        if x < 0:
            raise ValueError("negative")
        return np.sqrt(x)

    op.def_backward(numba.njit(lambda grad, output: grad / (2 * output)))
    both = run(jax.vmap(jax.value_and_grad(op)))
    assert_close(both(X), tuple(np.where(GOOD, [np.sqrt(abs(X)), 0.5 / np.sqrt(abs(X))], np.nan)))
    assert_close(both(abs(X)), (np.sqrt(abs(X)), 0.5 / np.sqrt(abs(X))))


@pytest.mark.parametrize("side_by_side", [False, True])
def test_any_other_error_names_the_batch_index(side_by_side, custom_op, run):
    with ThreadPoolExecutor(2) as pool:
        options = {"executor": pool, "thread_safe": side_by_side, "nan_on": ArithmeticError}
        op = custom_op(lambda x: x if x != 5 else {}[5], signature="()->()", **options)
        x = np.arange(8, dtype=np.float32)
        assert_fails(run(op), x, match="at batch index 5", raises=KeyError)
        assert_fails(run(op), x.reshape(2, 4), match=r"at batch index \(1, 1\)", raises=KeyError)
        op = make(host_rules, custom_op, executor=pool, thread_safe=side_by_side)
        op.def_backward(lambda grad, x: (x, x) if x != 9 else [][0])
        gradient = run(jax.grad(masked_loss(op)))
        assert_fails(gradient, X, 2.0, match="backward pass, at batch index 2", raises=IndexError)
