"""State that is overwritten, used up or lost: forward runs again, and must agree with itself."""

import ctypes
import gc
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
import scipy.sparse.linalg
from jax import P, lax
from support import assert_close, assert_fails, assert_same_function, normal

import jaxops
from jaxops._bridge.run import store


class Simulator:
    def solve(self, p):
        self.p = p

    def slope(self):
        return np.cos(self.p)


def in_work_array(ctx, x, work=np.empty(3, np.float32)):  # noqa: B008
    work[:] = x
    ctx.state = {"view": work[:]}
    return lambda ctx: np.cos(ctx.state["view"])


def in_locked_array(ctx, x, work=np.empty(3, np.float32)):  # noqa: B008
    work.flags.writeable = True
    work[:] = x
    work.flags.writeable = False
    ctx.state = work
    return lambda ctx: np.cos(ctx.state)


def in_a_record(ctx, x, records=np.empty(1, [("x", np.float32, 3)])):  # noqa: B008
    records["x"] = x
    ctx.state = records[0]
    return lambda ctx: np.cos(ctx.state["x"])


def in_c_memory(ctx, x, memory=(ctypes.c_float * 3)()):  # noqa: B008
    memory[:] = x
    ctx.state = np.ctypeslib.as_array(ctypes.cast(memory, ctypes.POINTER(ctypes.c_float)), (3,))
    return lambda ctx: np.cos(ctx.state)


def in_one_solver(ctx, x, simulator=Simulator()):  # noqa: B008
    simulator.solve(x)
    ctx.state = types.SimpleNamespace(slope=simulator.slope)
    return lambda ctx: ctx.state.slope()


class Library:
    """Its state is out of sight, as a Fortran module's is."""

    def solve(self, p):
        Library.p = p


def behind_a_handle(ctx, x, library=Library()):  # noqa: B008
    library.solve(x)
    ctx.state = library
    return lambda ctx: np.cos(ctx.state.p)


def in_a_closure(ctx, x, box=[]):  # noqa: B006
    box[:] = [x]
    ctx.state = lambda: np.cos(box[0])
    return lambda ctx: ctx.state()


def doubled_in_place(ctx, x):
    def slope(ctx):
        ctx.state.half *= 2
        return ctx.state.half

    ctx.state = types.SimpleNamespace(half=np.cos(x) / 2)
    return slope


def overwritten_by_lapack(ctx, x):
    ctx.state, half = np.cos(x) / 2, np.eye(3, dtype=np.float32) / 2
    return lambda ctx: scipy.linalg.solve_triangular(half, ctx.state, overwrite_b=True)


def in_an_iterator(ctx, x):
    ctx.state = iter([np.cos(x), np.ones(3), np.ones(3)] * 9)
    return lambda ctx: next(ctx.state)


def sine(custom_op, save, runs=None, **options):
    slope = []

    @custom_op(**options)
    def op(x, *, ctx):
        if runs is not None:
            runs.append(1)
        slope[:] = [save(ctx, x)]
        return np.sin(x)

    op.def_backward(lambda grad, ctx: grad * slope[0](ctx))
    return op


def products(f, count=5):
    def apply(x):
        pullback = jax.vjp(f, x)[1]
        return lax.map(pullback, normal(count, *x.shape))

    return apply


@pytest.mark.parametrize(
    "save",
    [
        in_work_array,
        in_locked_array,
        in_a_record,
        in_c_memory,
        in_one_solver,
        behind_a_handle,
        in_a_closure,
        doubled_in_place,
        overwritten_by_lapack,
        in_an_iterator,
    ],
)
@pytest.mark.sweep
def test_state_that_is_overwritten_or_used_up(save, custom_op, run):
    def everything(f, x):
        nested = jax.grad(lambda x: f(f(x)).sum())
        return jax.vmap(nested)(x), jax.jacrev(jax.vmap(f))(x), products(f)(x[0])

    x, op = normal(2, 3), sine(custom_op, save)
    assert_close(run(lambda x: everything(op, x))(x), everything(jnp.sin, x))


def test_a_solver_that_the_caller_uses_between_the_passes():
    pullback = jax.vjp(sine(jaxops.custom_op, in_one_solver), x := normal(3))[1]
    in_one_solver(types.SimpleNamespace(), 2 * x)
    assert_close(pullback(x), x * np.cos(x))


MATRIX, CONSTANT = scipy.sparse.eye_array(3, format="csc"), np.ones(3)


def beside_constants(ctx, x):
    ctx.state = np.cos(x), MATRIX, CONSTANT
    return lambda ctx: ctx.state[1] @ ctx.state[0] * ctx.state[2]


def in_superlu(ctx, x):
    ctx.lu = scipy.sparse.linalg.splu(scipy.sparse.diags_array(1 / np.cos(x), format="csc"))
    return lambda ctx: ctx.lu.solve(np.ones(3, np.float32))


def in_its_own_solver(ctx, x):
    ctx.state = Simulator()
    ctx.state.solve(x)
    ctx.state.itself = ctx.state.slope
    return lambda ctx: ctx.state.itself()


@pytest.mark.parametrize("save", [beside_constants, in_superlu, in_its_own_solver])
def test_state_that_is_safe_costs_no_further_forward(save, custom_op, run):
    op, x = sine(custom_op, save, runs := []), normal(4, 3)
    assert_same_function(jax.vmap(op), jnp.sin, x, wrap=run)
    assert len(runs) == 4
    runs.clear()
    assert_close(run(products(op, 20))(x[0]), products(jnp.sin, 20)(x[0]))
    assert len(runs) == 2


def dropout(custom_op, reads):
    rng = np.random.default_rng(0)

    @custom_op(signature="(n)->(n)", max_saved=0)
    def drop(x, *, ctx):
        ctx.mask = rng.random(x.shape) < 0.5
        return x * ctx.mask

    if reads == "ctx":
        drop.def_backward(lambda grad, ctx: grad * ctx.mask)
    else:
        drop.def_backward(lambda grad, output: grad * (output != 0))
    return drop


@pytest.mark.parametrize(
    ("reads", "wrap"),
    [
        ("ctx", lambda f: f),
        ("ctx", lambda f: jax.vmap(lambda x: lax.cond(x[0] > 0, f, jnp.sin, x))),
        ("output", jax.checkpoint),
        ("output", lambda f: jax.vmap(jax.checkpoint(f))),
        ("output", lambda f: lambda x: lax.map(jax.checkpoint(f), x)),
    ],
)
@pytest.mark.parametrize("size", [50, 5000])
@pytest.mark.sweep
def test_an_unseeded_forward_is_told_to_take_a_key(size, reads, wrap, custom_op, run):
    step = run(jax.value_and_grad(lambda x: wrap(dropout(custom_op, reads))(x).sum()))
    assert_fails(step, jnp.ones((4, size)), match="take a key", raises=RuntimeError)


@pytest.mark.parametrize("kind", ["Explicit", "Auto", "shard_map"])
def test_checkpoint_is_checked_on_a_mesh(kind, make_mesh):
    make_mesh("Auto" if kind == "Auto" else "Explicit")

    def step(op):
        f = jax.checkpoint(op)
        f = jax.shard_map(f, in_specs=P("i"), out_specs=P("i")) if kind == "shard_map" else f
        return jax.jit(jax.value_and_grad(lambda x: f(x).sum()))

    x = jax.device_put(normal(4, 3), P("i"))
    assert_close(step(sine(jaxops.custom_op, in_superlu, signature="(n)->(n)"))(x)[1], np.cos(x))
    x = jax.device_put(np.ones((4, 50), np.float32), P("i"))
    assert_fails(step(dropout(jaxops.custom_op, "ctx")), x, match="a key", raises=RuntimeError)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint])
@pytest.mark.parametrize("p", [0.0, 3.0])
def test_a_converged_solver_may_start_at_random(p, wrap, custom_op, run):
    rng = np.random.default_rng(0)

    @custom_op(max_saved=0, out_dtype=(None, np.int32), host_dtype=np.float64)
    def root(p, *, ctx):
        x, steps = 10 ** rng.uniform(0, 3), 0
        while abs(error := np.arcsinh(x) + x - p) > 1e-6:
            x, steps = x - error / 1.7, steps + 1
        ctx.slope = 1 / (1 + (1 + x * x) ** -0.5)
        return x, steps

    root.def_backward(lambda grad, ctx: grad[0] * ctx.slope)
    x, slope = run(jax.value_and_grad(wrap(lambda p: root(p)[0])))(p)
    assert_close(slope, 1 / jax.grad(lambda x: jnp.arcsinh(x) + x)(x))


def test_a_policy_that_saves_the_op_is_obeyed(custom_op):
    op = sine(custom_op, in_superlu, runs := [])
    saved = jax.checkpoint(op, policy=jax.checkpoint_policies.everything_saveable)
    assert_same_function(saved, jnp.sin, normal(3))
    assert len(runs) == 1


class Token:
    pass


def counting(alive):
    def save(ctx, x):
        ctx.slope, ctx.token = np.cos(x), Token()
        alive.add(ctx.token)
        return lambda ctx: ctx.slope

    return save


def test_state_that_was_kept_for_reuse_does_not_pile_up(custom_op):
    op = sine(custom_op, counting(alive := weakref.WeakSet()))
    step = jax.jit(products(op))
    for _ in range(60):
        jax.block_until_ready(step(normal(3)))
    assert len(alive) <= 17
    pullback = jax.vjp(op, normal(3))[1]
    pullback(normal(3)), pullback(normal(3))
    before = len(alive)
    del pullback
    gc.collect()
    assert len(alive) == before - 1


def test_the_bound_holds_where_size_is_hidden(monkeypatch):
    assert store._resident_bytes() > 1 << 20
    alive = weakref.WeakSet()
    monkeypatch.setattr(store, "_resident_bytes", lambda: (len(alive) + 100) * (4 << 20))
    abandon = jax.jit(lambda x: jax.vjp(sine_op, x))
    sine_op = sine(jaxops.custom_op, counting(alive))
    for _ in range(200):
        jax.block_until_ready(abandon(1.0))
    assert 256 // 4 <= len(alive) <= 256 // 4 + 5
