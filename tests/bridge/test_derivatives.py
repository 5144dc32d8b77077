import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from support import SECOND_ORDERS, assert_close, assert_fails, assert_same_function, normal

import jaxops


@pytest.mark.parametrize("vectorized", [False, True])
def test_a_tangent_rule_gives_forward_mode(vectorized, custom_op, run):
    @custom_op(vectorized=vectorized)
    def op(a, b, n, *, ctx):
        ctx.cos = np.cos(a)
        return np.sin(a) * b * n[..., None]

    @op.def_tangent
    def _(tangents, a, b, n, ctx):
        ta, tb, tn = tangents
        assert tn.dtype == np.int32 and not tn.any()
        return (ctx.cos * b * ta + np.sin(a) * tb) * n[..., None]

    def transforms(f):
        _, linear = jax.linearize(f, a, b)
        return (
            jax.jacfwd(f, (0, 1))(a, b),
            jax.jacfwd(jax.vmap(f, (0, None)), 1)(normal(2, 3), b),
            linear(b, a),
        )

    a, b = normal(3), normal(3, seed=1)
    assert_close(
        run(lambda: transforms(lambda a, b: op(a, b, 2)))(),
        transforms(lambda a, b: 2 * jnp.sin(a) * b),
    )


@pytest.mark.parametrize(("outer", "inner"), SECOND_ORDERS)
@pytest.mark.sweep
def test_bessel_functions_to_second_order(outer, inner, custom_op, run):
    @custom_op(vectorized=True, host_dtype=np.float64)
    def jv(x, *, order):
        return scipy.special.jv(order, x)

    @jv.def_backward(traced=True)
    def _(grad, x, order):
        return grad * (jv(x, order=order - 1) - jv(x, order=order + 1)) / 2

    x = np.array([0.3, 2.0, 7.5], np.float32)
    hessian = run(outer(inner(lambda x: jv(x, order=1).sum())))(x)
    assert_close(hessian, np.diag(scipy.special.jvp(1, x.astype(float), 2)))
    third = jax.vmap(jax.grad(jax.grad(jax.grad(lambda x: jv(x, order=1)))))
    assert_close(run(third)(x), scipy.special.jvp(1, x.astype(float), 3))


@pytest.mark.parametrize(("outer", "inner"), SECOND_ORDERS)
@pytest.mark.sweep
def test_a_traced_rule_that_passes_the_cotangent_to_an_op(outer, inner, custom_op):
    solve = custom_op(lambda a, b: np.linalg.solve(a, b), signature="(n,n),(n)->(n)")

    @solve.def_backward(traced=True)
    def _(grad, a, output):
        gb = solve(a.T, grad)
        return -jnp.outer(gb, output), gb

    def second(f):
        return jax.jit(
            outer(inner(lambda a, b: jnp.sin(jax.vmap(f, (None, 0))(a, b)).sum(), (0, 1)), (0, 1))
        )

    a, b = normal(2, 2) + 3 * np.eye(2, dtype=np.float32), normal(3, 2)
    assert_close(second(solve)(a, b), second(jnp.linalg.solve)(a, b))


@pytest.fixture
def fft(custom_op):
    op = custom_op(lambda x: np.fft.fft(x), signature="(n)->(n)", linear=("x",))
    op.def_backward(lambda grad: np.fft.fft(grad))  # The DFT matrix is symmetric.
    return op


def test_linear_transpose_of_a_complex_fft(fft, run):
    x, y = normal(2, 5, dtype=np.complex64), normal(2, 5, dtype=np.complex64, seed=1)

    def transposes(f):
        once = jax.linear_transpose(f, x)
        return once(y), jax.linear_transpose(once, y)((x,)), jax.jvp(f, (x,), (y,))

    assert_close(run(lambda: transposes(fft))(), transposes(jnp.fft.fft))


@pytest.mark.parametrize(("outer", "inner"), SECOND_ORDERS)
@pytest.mark.sweep
def test_a_linear_op_has_every_order(outer, inner, fft):
    def loss(f):
        return lambda x: (jnp.abs(f(jnp.exp(1j * x.astype(jnp.complex64)))) ** 3).sum()

    x = normal(4)
    assert_close(jax.jit(outer(inner(loss(fft))))(x), outer(inner(loss(jnp.fft.fft)))(x), 1e-4)


def test_linear_in_one_input_of_two(custom_op, run):
    @custom_op(signature="(m,n),(n)->(m)", linear="x")
    def matvec(a, x, *, ctx):
        ctx.transposed = a.T
        return a @ x

    matvec.def_backward(lambda grad, x, ctx: (np.outer(grad, x), ctx.transposed @ grad))
    a, x = normal(2, 3), normal(3)
    assert_same_function(matvec, jnp.matmul, a, x, wrap=run)
    assert_close(run(jax.linear_transpose(lambda x: matvec(a, x), x))(normal(2)), a.T @ normal(2))
    assert_close(run(jax.hessian(lambda x: (matvec(a, x) ** 2).sum()))(x), 2 * a.T @ a)
    assert_fails(run(jax.jacfwd(matvec)), a, x, match="def_tangent", raises=TypeError)
    assert_fails(
        run(jax.linear_transpose(lambda a: matvec(a, x), a)),
        normal(2),
        match="transposed in `a`.*linear=",
        raises=TypeError,
    )


def test_a_host_pullback_is_linear_in_its_cotangent(custom_op):
    op = custom_op(np.sin)
    op.def_backward(lambda grad, x: grad * np.cos(x))
    x = normal(3)
    assert_close(jax.jacfwd(jax.vjp(op, x)[1])(x), np.diag(np.cos(x)))


def test_a_derivative_that_is_discarded_needs_no_rule(custom_op, run):
    op = custom_op(np.sin)
    assert_close(run(jax.grad(lambda x: x * jax.lax.stop_gradient(op(x))))(1.0), np.sin(1))
    op.def_backward(lambda grad, x: grad * np.cos(x))
    slope = jax.grad(op)
    assert_close(run(jax.grad(lambda x: x * jax.lax.stop_gradient(slope(x))))(1.0), np.cos(1))


def test_a_derivative_that_cannot_be_had_names_the_rule(custom_op, run):
    op = custom_op(np.sin)
    assert_fails(run(jax.grad(op)), 1.0, match="@sin.def_backward", raises=TypeError)
    assert run(jax.grad(lambda x: x * op(jax.lax.stop_gradient(x))))(0.0) == 0
    op.def_backward(lambda grad, x: grad * np.cos(x))
    assert run(jax.grad(op))(0.0) == 1
    assert_fails(run(jax.jacfwd(op)), 1.0, match="@sin.def_tangent", raises=TypeError)
    op.def_tangent(lambda tangents, x: tangents[0] * np.cos(x))
    for outer, inner in SECOND_ORDERS:
        assert_fails(
            run(outer(inner(op))), 1.0, match=r"@sin.def_backward\(traced=True\)", raises=TypeError
        )

    forward_only = custom_op(np.sin)
    forward_only.def_tangent(lambda tangents, x: tangents[0] * np.cos(x))
    assert_fails(run(jax.grad(forward_only)), 1.0, match="@sin.def_backward", raises=TypeError)


def test_a_rule_that_is_added_or_replaced_takes_effect(custom_op, run):
    op = custom_op(lambda x: 2 * x)
    gradient = run(jax.grad(jax.jit(lambda x: op(x))))
    assert_fails(gradient, 1.0, match="def_backward", raises=TypeError)
    for slope, traced in ((3, False), (2, False), (5, True)):
        op.def_backward(lambda grad, factor=slope: factor * grad, traced=traced)
        assert gradient(1.0) == slope


def test_a_tangent_rule_wins_forward_mode_and_a_traced_one_gives_the_next_order(custom_op, run):
    op, used = custom_op(np.sin), []
    op.def_backward(lambda grad, x: grad * jnp.cos(x), traced=True)
    op.def_tangent(lambda tangents, x: used.append(1) or tangents[0] * np.cos(x))
    assert_close(run(jax.jacfwd(op))(1.0), np.cos(1))
    assert used
    for outer, inner in SECOND_ORDERS:
        assert_close(run(outer(inner(op)))(1.0), -np.sin(1))


@pytest.mark.parametrize("nan_on", [(), ArithmeticError])
@pytest.mark.parametrize("rule", ["jacobian", "implicit", "solve", "numeric", "traced"])
@pytest.mark.sweep
def test_python_numbers_as_inputs_and_seeds(rule, nan_on):
    op = jaxops.custom_op(lambda x, n: np.sqrt(x * n), host_dtype=float, nan_on=nan_on)
    if rule == "jacobian":
        op.def_jacobian(lambda n, output: (n / 2 / output, None))
    if rule in ("implicit", "solve"):
        op.def_implicit(lambda root, x, n: root * root - x.reshape(()) * n.astype(x.dtype))
    if rule == "solve":
        op.def_solve(lambda rhs, output: rhs / 2 / output)
    if rule == "numeric":
        op.def_numeric_gradient()
    if rule == "traced":
        op.def_backward(
            lambda grad, x: (grad.reshape(()) / x.reshape(()) ** 0.5, None), traced=True
        )
    assert_close(jax.jvp(lambda x: op(x, 4), [4.0], [3.0])[1], 1.5)
    assert_close(jax.vjp(lambda x: op(x, 4), 4.0)[1](3.0)[0], 1.5)
    assert_close(jax.linearize(lambda x: op(x, 4), 4.0)[1](3.0), 1.5)
