"""`def_jacobian`: both modes from one rule, and the next order from the op that it returns."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax import P, lax
from support import SECOND_ORDERS, assert_close, assert_fails, derivatives, normal

import jaxops


def reference(a, b):
    return jnp.sin(a) * b.sum(), a @ a


def two_by_two(custom_op, calls, **options):
    @custom_op(signature="(n),(m)->(n),()", **options)
    def op(a, b):
        return np.sin(a) * b.sum(), a @ a

    @op.def_jacobian
    def jacobian(a, b, needs_grad):
        calls.append(needs_grad)
        in_b = np.outer(np.sin(a), np.ones_like(b)) if needs_grad[1] else None
        return (np.diag(np.cos(a) * b.sum()), in_b), (2 * a, np.zeros_like(b))

    return op, jacobian


PROGRAMS = {
    "plain": lambda f: f,
    "shared input": lambda f: lambda a, b: jax.vmap(f, (0, None))(jnp.stack([a, 2 * a]), b),
    "scan": lambda f: lambda a, b: lax.scan(lambda a, _: f(a, b), a, length=3),
    "checkpoint": jax.checkpoint,
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.sweep
def test_both_modes(name, custom_op, run):
    op, program, args = two_by_two(custom_op, [])[0], PROGRAMS[name], (normal(3), normal(2))
    actual = run(lambda *args: derivatives(program(op), *args))(*args)
    assert_close(actual, derivatives(program(reference), *args))


def test_it_runs_once_for_a_linearisation_and_only_for_what_is_needed(custom_op, run):
    op, _ = two_by_two(custom_op, calls := [])
    a, b = normal(3), normal(2)

    def products(f):
        _, linear = jax.linearize(lambda a: f(a, b)[0], a)
        transposed = jax.linear_transpose(linear, a)
        return lax.map(lambda v: transposed(linear(v)), normal(20, 3))

    assert_close(run(lambda: products(op))(), products(reference))
    assert calls == [(True, False)]


def test_the_decorator_returns_the_jacobian_as_an_op(custom_op, run):
    _, jacobian = two_by_two(custom_op, [])
    a, b = normal(4, 3), normal(2)
    expected = jax.vmap(jax.jacobian(reference, (0, 1)), (0, None))(a, b)
    assert jax.tree.structure(jacobian(a, b)) == jax.tree.structure(expected)
    assert_close(run(jacobian)(a, b), expected)


@pytest.mark.parametrize(("outer", "inner"), SECOND_ORDERS)
@pytest.mark.sweep
def test_a_numeric_second_order(outer, inner, custom_op):
    op, jacobian = two_by_two(custom_op, [], host_dtype=np.float64)
    jacobian.def_numeric_gradient()
    for argnums in (0, (0, 1)):
        actual, expected = (
            jax.jit(outer(inner(f, argnums), (0, 1)))(normal(3), normal(2)) for f in (op, reference)
        )
        assert_close(actual, expected)


@pytest.mark.sweep
def test_a_chain_to_third_order(custom_op, run):
    @custom_op(signature="()->()", vectorized=True, host_dtype=np.float64)
    def gamma(x):
        return scipy.special.gamma(x)

    @gamma.def_jacobian
    def slope(x, output):
        return output * scipy.special.digamma(x)

    x = np.float32([0.7, 2.5])
    first = jax.grad(gamma)
    assert_fails(run(jax.grad(first)), 1.0, match="Jacobian of 'gamma'.*@slope", raises=TypeError)

    @slope.def_jacobian
    def curvature(x, output):
        return output * scipy.special.digamma(x) + scipy.special.gamma(x) * scipy.special.zeta(2, x)

    curvature.def_numeric_gradient()
    for order in (lambda f: jax.grad(jax.grad(f)), lambda f: jax.jacfwd(jax.hessian(f))):
        expected = jax.vmap(order(lambda x: jnp.exp(jax.lax.lgamma(x))))(x)
        assert_close(run(jax.vmap(order(gamma)))(x), expected, 1e-4)


def test_sensitivities_on_ctx(custom_op, run):
    runs = []

    @custom_op
    def simulate(x, *, ctx):
        runs.append(1)
        ctx.sensitivities = np.diag(np.cos(x))
        return np.sin(x)

    simulate.def_jacobian(lambda ctx: ctx.sensitivities).def_numeric_gradient()
    x = normal(3)
    assert_close(run(jax.jacfwd(simulate))(x), np.diag(np.cos(x)))
    assert len(runs) == 1
    assert_close(run(jax.hessian(simulate))(x), jax.hessian(jnp.sin)(x), 1e-3)


def test_complex_numbers_and_integer_results(custom_op):
    op = custom_op(
        lambda z, x, n: (z * z * x, abs(z) ** 2, n),
        signature="(),(),()->(),(),()",
        out_dtype=(np.complex64, np.float32, np.int32),
    )
    op.def_jacobian(lambda z, x: ((2 * z * x, z * z, None), (2 * z.conj(), 0, None), None))
    args = normal(3, dtype=np.complex64), normal(3)
    expected = derivatives(lambda z, x: (z * z * x.astype(z.dtype), abs(z) ** 2), *args)
    assert_close(derivatives(lambda z, x: op(z, x, 1)[:2], *args), expected)


def test_the_rule_written_for_a_mode_wins(custom_op, run):
    op, used = custom_op(np.sin), []
    op.def_numeric_gradient()
    op.def_backward(lambda grad, x: used.append("backward") or grad * np.cos(x))
    slope = op.def_jacobian(lambda x: used.append("Jacobian") or np.cos(x))
    assert_close([run(mode(op))(1.0) for mode in (jax.grad, jax.jacfwd)], [np.cos(1)] * 2)
    assert used == ["backward", "Jacobian"]
    slope.def_jacobian(lambda x: -np.sin(x))
    for outer, inner in SECOND_ORDERS:
        assert_close(run(outer(inner(op)))(1.0), -np.sin(1))


@pytest.mark.parametrize("kind", ["Explicit", "Auto"])
def test_on_a_mesh(kind, custom_op, make_mesh):
    op, (a, b) = two_by_two(custom_op, [])[0], (normal(8, 3), normal(2))

    def gradient(f):
        return jax.jit(jax.grad(lambda a, b: jnp.sin(f(a, b)[0]).sum(), (0, 1)))

    expected = gradient(jax.vmap(reference, (0, None)))(a, b)
    make_mesh(kind)
    assert_close(gradient(op)(jax.device_put(a, P("i")), b), expected)


def test_in_numba():
    numba = pytest.importorskip("numba")
    op = jaxops.custom_op(numba.njit(lambda x: np.sin(x)))
    op.def_jacobian(numba.njit(lambda x: np.diag(np.cos(x))))
    x, gradient = normal(4, 3), jax.jit(jax.vmap(jax.grad(lambda x: op(x).sum())))
    assert_close(gradient(x), np.cos(x))
    with jax.default_device(jax.devices("cpu")[0]):
        assert "callback" not in gradient.lower(x).as_text()


@pytest.mark.parametrize(
    ("blocks", "message"),
    [
        (
            lambda x: np.cos(x),
            r"Jacobian of the result in `x` has shape \(3,\), not \(3, 3\).*block",
        ),
        (lambda x: None, "is None. It is needed"),
        (lambda x: (np.eye(3), np.eye(3)), "returned a tuple of 2"),
    ],
)
def test_a_wrong_jacobian(blocks, message, custom_op, run):
    op = custom_op(np.sin)
    op.def_jacobian(blocks)
    assert_fails(
        run(jax.jacfwd(op)),
        normal(3),
        match=f"'sin', Jacobian pass: .*{message}",
        raises=(ValueError, TypeError),
    )


@pytest.mark.parametrize("vectorized", [False, True])
def test_the_next_order_of_sensitivities_left_on_ctx(vectorized, custom_op, run):
    @custom_op(signature="()->()", host_dtype=float, vectorized=vectorized)
    def op(x, *, ctx):
        ctx.slope = np.cos(x)
        return np.sin(x)

    slope = op.def_jacobian(lambda ctx: ctx.slope).def_numeric_gradient()
    x = normal(3)
    assert_close(run(slope)(x), np.cos(x))
    assert_close(run(jax.vmap(jax.hessian(op)))(x), -np.sin(x))
