from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, assert_fails, assert_same_function, normal


@pytest.mark.parametrize(
    "options", [{}, {"vectorized": True}, {"max_saved": 0}, {"thread_safe": True}]
)
def test_values_and_derivatives(options, custom_op, run):
    with ThreadPoolExecutor(2) as pool:

        @custom_op(zero_copy=True, executor=pool if "thread_safe" in options else None, **options)
        def op(a, b, *, out, ctx):
            ctx.b = b.copy()
            np.multiply(a, b, out=out)

        @op.def_backward
        def _(grad, a, ctx, *, out):
            out[0][...], out[1][...] = grad * ctx.b, grad * a

        op.def_tangent(
            lambda tangents, a, b, out: np.add(tangents[0] * b, a * tangents[1], out=out)
        )
        a, b = normal(4, 3), normal(3)
        assert_same_function(op, jnp.multiply, a[0], b, wrap=run)
        assert_same_function(lambda a: op(a, b), lambda a: a * b, a[0], wrap=run)
        assert_same_function(
            jax.vmap(op, (0, None)), jax.vmap(jnp.multiply, (0, None)), a, b, wrap=run
        )
        assert_close(run(jax.jacfwd(op))(a[0], b), np.diag(b))


def test_a_ufunc_and_its_numeric_gradient(custom_op):
    op = custom_op(np.sin, zero_copy=True).def_numeric_gradient()
    assert_same_function(op, jnp.sin, normal(3), tol=1e-3)


def test_arrays_are_c_contiguous(custom_op, run):
    @custom_op(zero_copy=True, vectorized=True)
    def op(x, *, out, ctx):
        out[...] = x.flags.c_contiguous and out.flags.c_contiguous

    op.def_backward(
        lambda grad, ctx, out: np.copyto(out, grad.flags.c_contiguous and out.flags.c_contiguous)
    )
    assert run(op)(normal(3, 4)[:, 1]).all()
    assert run(jax.vmap(jax.jacrev(op)))(normal(2, 3)).all()


def test_inputs_cannot_be_written(custom_op, run):
    x = jnp.ones(3)
    assert_fails(
        run(custom_op(lambda x, *, out: x.fill(0), zero_copy=True)),
        x,
        match="read-only",
        raises=ValueError,
    )
    assert_close(x, np.ones(3))


@pytest.mark.parametrize(
    "keep", [lambda x, out: x[1:].T, lambda x, out: out, lambda x, out: memoryview(x)]
)
def test_a_kept_view_is_an_error(keep, custom_op, run):
    kept = []

    @custom_op(zero_copy=True)
    def op(x, *, out):
        out[...] = x
        kept.append(keep(x, out))

    assert_fails(
        run(op), normal(3), match="a view of (`x`|the result) was kept.*copy", raises=RuntimeError
    )


def test_a_view_in_a_dead_cycle_is_not(custom_op, run):
    @custom_op(zero_copy=True)
    def op(x, *, out):
        cycle = [x]
        cycle.append(cycle)
        out[...] = x

    assert_close(run(op)(normal(3)), normal(3))


def test_returning_in_place_of_writing(custom_op, run):
    op = custom_op(lambda x, *, out: 2 * x, zero_copy=True)
    assert_fails(run(op), normal(3), match="results go into `out`", raises=TypeError)


@pytest.mark.parametrize("zero_copy", [False, True])
def test_no_traceback_holds_a_view(zero_copy, custom_op):
    errors = []

    def fail(x, *, out=None):
        try:
            raise KeyError("first")
        except KeyError as first:
            errors.extend([first, ValueError("second")])
            raise errors[-1] from first

    with pytest.raises(jax.errors.JaxRuntimeError, match=r"(?s)first.*second"):
        jax.jit(jax.vmap(custom_op(fail, zero_copy=zero_copy)))(normal(2, 3)).block_until_ready()
    assert [error.__traceback__ for error in errors] == [None, None]
