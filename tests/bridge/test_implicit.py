"""`def_implicit` and `def_solve`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
from jax import P, lax
from support import SECOND_ORDERS, assert_close, assert_fails, derivatives, normal

import jaxops


def matrix(*batch, n=3, dtype=np.float32):
    return normal(*batch, n, n, dtype=dtype) + 4 * np.eye(n, dtype=dtype)


def linear_solve(custom_op, on_host=True, runs=None, **options):
    @custom_op(signature="(n,n),(n)->(n)", **options)
    def solve(a, b, *, ctx):
        if runs is not None:
            runs.append(1)
        ctx.lu = scipy.linalg.lu_factor(a)
        return scipy.linalg.lu_solve(ctx.lu, b)

    solve.def_implicit(lambda x, a, b: a @ x - b)
    if on_host:
        solve.def_solve(
            lambda rhs, transpose, ctx: scipy.linalg.lu_solve(ctx.lu, rhs, trans=int(transpose))
        )
    return solve


@pytest.fixture(params=["dense", "def_solve"])
def solve(request, custom_op):
    return linear_solve(custom_op, request.param == "def_solve")


PROGRAMS = {
    "plain": lambda f: f,
    "shared matrix": lambda f: lambda a, b: jax.vmap(f, (None, 0))(a, jnp.stack([b, b * b])),
    "scan": lambda f: lambda a, b: lax.scan(lambda b, _: (f(a, b), None), b, length=2)[0],
    "checkpoint": jax.checkpoint,
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.sweep
def test_both_modes(name, solve):
    program, args = PROGRAMS[name], (matrix(), normal(3))
    actual = jax.jit(lambda *args: derivatives(program(solve), *args))(*args)
    assert_close(actual, derivatives(program(jnp.linalg.solve), *args))


def test_complex_numbers_outside_jit(solve):
    args = matrix(dtype=np.complex64), normal(3, dtype=np.complex64)
    assert_close(derivatives(solve, *args), derivatives(jnp.linalg.solve, *args))


@pytest.mark.parametrize(("outer", "inner"), SECOND_ORDERS)
@pytest.mark.sweep
def test_a_hessian_shares_one_factorisation(outer, inner, custom_op, run):
    solve = linear_solve(custom_op, runs=(runs := []))

    def loss(f):
        return lambda p: jnp.sum(f(matrix(n=5) + jnp.diag(jnp.exp(p)), jnp.sin(p)) ** 3)

    p = normal(5)
    assert_close(run(outer(inner(loss(solve))))(p), jax.hessian(loss(jnp.linalg.solve))(p))
    assert len(runs) == 1


@pytest.mark.parametrize("on_host", [False, True])
def test_a_root_to_third_order(on_host, custom_op):
    @custom_op(signature="()->(),()", out_dtype=(None, np.int32), host_dtype=np.float64)
    def root(p, *, power):
        x, result = scipy.optimize.brentq(lambda x: x**power - p, 0, 9, full_output=True)
        return x, result.iterations

    root.def_implicit(lambda solution, p, power: (solution[0] ** power - p, None))
    if on_host:
        root.def_solve(lambda rhs, output, power: (rhs[0] / power / output[0] ** (power - 1), None))

    def third(f):
        return jax.jit(jax.vmap(jax.grad(jax.jacfwd(jax.grad(f)))))(np.float32([0.5, 2]))

    assert_close(third(lambda p: root(p, power=3)[0]), third(jnp.cbrt), 1e-4)


@pytest.mark.sweep
def test_an_optimiser_with_a_pytree_solution(custom_op, run):
    def cost(np, point, target):
        return np.sum(np.cosh(point["u"] - target)) + (point["v"] - np.sum(target**2)) ** 2

    @custom_op(infer=lambda t: {"u": t, "v": jax.ShapeDtypeStruct((), t.dtype)}, host_dtype=float)
    def argmin(target):
        split = lambda x: {"u": x[:-1], "v": x[-1]}  # noqa: E731
        return split(scipy.optimize.minimize(lambda x: cost(np, split(x), target), np.zeros(3)).x)

    argmin.def_implicit(lambda point, target: jax.grad(cost, 1)(jnp, point, target))
    expected = derivatives(lambda t: {"u": t, "v": jnp.sum(t**2)}, normal(2))
    assert_close(run(lambda t: derivatives(argmin, t))(normal(2)), expected, 1e-4)


def test_a_vectorized_solve_gets_the_batch(custom_op):
    shapes = []

    @custom_op(signature="()->()", vectorized=True)
    def root(p, *, ctx):
        ctx.slope = 2 * np.sqrt(p)
        return np.sqrt(p)

    root.def_implicit(lambda x, p: x * x - p)
    root.def_solve(lambda rhs, ctx: shapes.append(rhs.shape) or rhs / ctx.slope)
    p = 1 + abs(normal(2, 3))
    assert_close(jax.jit(lambda p: derivatives(root, p))(p), derivatives(jnp.sqrt, p))
    assert shapes == [(2, 3)] * 2


@pytest.mark.parametrize("kind", ["Explicit", "Auto", "shard_map"])
@pytest.mark.sweep
def test_on_a_mesh(kind, solve, make_mesh):
    def gradient(f):
        return jax.jit(jax.grad(lambda a, b: jnp.sin(f(a, b)).sum(), (0, 1)))

    a, b = matrix(), normal(8, 3)
    expected = gradient(jax.vmap(jnp.linalg.solve, (None, 0)))(a, b)
    make_mesh("Auto" if kind == "Auto" else "Explicit")
    if kind == "shard_map":
        solve = jax.shard_map(solve, in_specs=(P(), P("i")), out_specs=P("i"))
    assert_close(gradient(solve)(a, jax.device_put(b, P("i"))), expected)


def test_a_solve_in_numba():
    numba = pytest.importorskip("numba")
    root = jaxops.custom_op(numba.njit(lambda p: np.sqrt(p)))
    root.def_implicit(lambda x, p: x * x - p)
    root.def_solve(numba.njit(lambda rhs, output: rhs / (2 * output)))
    p = 1 + abs(normal(3))
    assert_close(jax.jit(jax.hessian(root))(p), jax.hessian(jnp.sqrt)(p))


def test_mistakes(custom_op):
    op = custom_op(np.sqrt)
    op.def_solve(lambda rhs: rhs)
    assert_fails(jax.jacfwd(op), 1.0, match="def_implicit", raises=TypeError)
    op.def_implicit(lambda root, x: (root * root - x).sum())
    message = r"'sqrt', implicit pass: the residual .* shape \(\), not \(3,\).*solution's size"
    assert_fails(jax.jacfwd(op), np.ones(3, np.float32), match=message, raises=ValueError)
    with pytest.raises(TypeError, match="implicit rule names `output`"):
        op.def_implicit(lambda root, output: root)


def test_a_residual_written_in_numpy_names_the_op():
    op = jaxops.custom_op(np.sqrt)
    op.def_implicit(lambda root, x: np.square(root) - x)
    with pytest.raises(TypeError, match=r"op 'sqrt', implicit pass.*write it with jax.numpy"):
        jax.grad(op)(4.0)
