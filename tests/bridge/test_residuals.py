"""Residuals that no forward call made, which JAX and its libraries hand to a rule and discard."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import assert_close, assert_same_function, normal

import jaxops

X = np.float32([1, 2, 3])


def nonzero(x):
    if not np.all(x):
        raise ZeroDivisionError
    return x


def with_ctx(custom_op, **options):
    @custom_op(**options)
    def invert(x, *, ctx):
        ctx.slope = -1 / nonzero(x) ** 2
        return 1 / x

    invert.def_backward(lambda grad, ctx: grad * ctx.slope)
    return invert


def vectorized(custom_op):
    return with_ctx(custom_op, vectorized=True)


def without_ctx(custom_op):
    invert = custom_op(lambda x: 1 / x)
    invert.def_backward(lambda grad, x: -grad / nonzero(x) ** 2)
    return invert


def traced(custom_op):
    invert = custom_op(lambda x: 1 / nonzero(x))
    invert.def_backward(lambda grad, x: -grad * invert(x) ** 2, traced=True)
    return invert


def implicit(custom_op):
    invert = custom_op(lambda x: 1 / x)
    invert.def_implicit(lambda y, x: x * y - 1)
    invert.def_solve(lambda rhs, x: rhs / nonzero(x))
    return invert


@functools.cache
def numba_backward():
    return pytest.importorskip("numba").njit(lambda grad, x: -grad / x**2 * (x[0] / x[0]))


def in_numba(custom_op):
    invert = custom_op(lambda x: 1 / x)
    invert.def_backward(numba_backward())
    return invert


@pytest.fixture(params=[with_ctx, vectorized, without_ctx, traced, implicit, in_numba])
def invert(request, custom_op):
    return request.param(custom_op)


def test_zeroed_residuals_run_no_user_code(invert, run):
    pullback = jax.tree.map(jnp.zeros_like, jax.vjp(invert, X)[1])
    assert_close(run(lambda pullback: pullback(X))(pullback), np.zeros(3))


@pytest.mark.sweep
def test_a_branch_that_some_elements_do_not_take(invert, run):
    def program(f):
        def element(x, w):
            return lax.cond(x[0] > 0, lambda: f(x * w), lambda: jnp.sin(x))

        return jax.vmap(jax.vmap(jax.grad(lambda *a: element(*a).sum(), (0, 1)), (0, None)))

    args = normal(2, 4, 3), normal(2, 3)
    assert_close(run(program(invert))(*args), program(jnp.reciprocal)(*args), 1e-4)


@pytest.mark.parametrize("max_saved", [0, None])
def test_each_branch_gets_its_own_ctx(max_saved, custom_op, run):
    @custom_op(max_saved=max_saved)
    def times(a, b, *, name, ctx, needs_grad):
        setattr(ctx, f"{name}{needs_grad}", b if needs_grad[0] else a)
        return a * b * len(name)

    @times.def_backward
    def _(grad, name, ctx, needs_grad):
        return [grad * getattr(ctx, f"{name}{needs_grad}") * len(name)] * 2

    def program(f):
        branches = [
            lambda x, w: f(x, w, name="a"),
            lambda x, w: f(w, x, name="a"),
            lambda x, w: f(x, w, name="bb"),
            lambda x, w: f(jnp.exp(x), w, name="a") ** 2,
        ]
        return jax.vmap(jax.grad(lambda x, i: lax.switch(i, branches, x, 3.0)))

    args = normal(8), np.arange(8) % 4
    assert_close(run(program(times))(*args), program(lambda a, b, name: a * b * len(name))(*args))


def test_a_shared_gradient_leaves_out_the_discarded_elements(custom_op):
    op = custom_op(lambda x, w: x * w, signature="(),()->()")
    op.def_backward(lambda grad, x, w: (grad * w, grad * nonzero(x)))
    pullbacks = jax.vmap(lambda x: jax.vjp(op, x, 2.0)[1])(normal(3, 4))
    some = jax.tree.map(lambda leaf: jnp.asarray(leaf).at[1].set(0), pullbacks)
    expected = np.float32([[2], [0], [2]]) * np.ones(4), normal(3, 4).sum(1) * np.float32([1, 0, 1])
    assert_close(jax.vmap(lambda pullback: pullback(jnp.ones(4)))(some), expected)


def test_optimistix_levenberg_marquardt(default_promotion):
    optimistix = pytest.importorskip("optimistix")
    invert = with_ctx(jaxops.custom_op)
    invert.def_tangent(lambda tangents, ctx: tangents[0] * ctx.slope)
    solver = optimistix.LevenbergMarquardt(1e-6, 1e-6)
    fit = optimistix.least_squares(lambda x, _: invert(x) - 1 / X, solver, jnp.ones(3))
    assert_close(fit.value, X)


def test_linear_vectorized_and_ctx_together(custom_op, run):
    @custom_op(linear="x", vectorized=True)
    def times(x, w, *, ctx):
        ctx.w = w
        return x * w

    times.def_backward(lambda grad, ctx: (grad * ctx.w, None))
    jacobians = run(jax.vmap(jax.jacfwd(lambda x: times(x, X))))(normal(4, 3))
    assert_close(jacobians, np.broadcast_to(np.diag(X), (4, 3, 3)))
    assert_same_function(lambda x: times(x, X), lambda x: x * X, normal(3), wrap=run)
