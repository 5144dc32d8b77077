"""`ctx`: that it is right, that forward is not run again needlessly, and that it is freed."""

import collections
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from jax import lax
from support import assert_close, assert_fails, assert_same_function, normal, value_and_grads

import jaxops


class Token:
    pass


class Sine:
    """An op whose gradient is all in `ctx`, with a count of its forwards and its living state."""

    def __init__(self, custom_op, ballast=0, **options):
        self.forwards, self.alive = 0, weakref.WeakSet()

        @custom_op(**options)
        def sine(x, *, ctx):
            self.forwards += 1
            ctx.slope, ctx.token, ctx.ballast = np.cos(x), Token(), np.empty(ballast, np.uint8)
            self.alive.add(ctx.token)
            return np.sin(x)

        sine.def_backward(lambda grad, ctx: grad * ctx.slope)
        self.op = sine


@pytest.fixture
def sine(custom_op):
    return Sine(custom_op)


def scanned(f, length=5):
    return lambda x: lax.scan(lambda x, _: (f(x), None), x, length=length)[0]


PROGRAMS = {
    "plain": (lambda f: f, 1),
    "twice": (lambda f: lambda x: f(f(x)) * f(2 * x), 3),
    "scan": (scanned, 5),
    "vmap": (jax.vmap, 3),
    "scan of vmap": (lambda f: scanned(jax.vmap(f)), 15),
    "cond": (lambda f: lambda x: lax.cond(x[0] > -9, f, lambda x: 2 * f(x), x), 1),
    "checkpoint": (jax.checkpoint, 2),
    "scan of checkpoint": (lambda f: scanned(jax.checkpoint(f)), 10),
    "checkpoint of scan": (lambda f: jax.checkpoint(scanned(jax.jit(f))), 10),
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.sweep
def test_right_with_no_extra_forward_and_nothing_left(name, sine, run):
    program, forwards = PROGRAMS[name]
    assert_same_function(program(sine.op), program(jnp.sin), normal(3), wrap=run)
    assert (sine.forwards, len(sine.alive)) == (forwards, 0)


@pytest.mark.parametrize("vectorized", [False, True])
def test_a_jacobian_costs_one_forward(vectorized, custom_op, run):
    sine, x = Sine(custom_op, vectorized=vectorized), normal(4)
    assert_close(run(jax.jacrev(sine.op))(x), np.diag(np.cos(x)))
    assert (sine.forwards, len(sine.alive)) == (1, 0)


def test_a_pullback_used_again_runs_forward_again_once(sine):
    x = normal(3)
    _, pullback = jax.vjp(sine.op, x)
    assert_close(pullback(x), x * np.cos(x))
    assert_close(jax.jit(jax.vmap(pullback))(np.eye(3, dtype=np.float32)), np.diag(np.cos(x)))
    assert sine.forwards == 2


def test_two_forwards_before_their_backwards(sine, run):
    forward = run(lambda x: jax.vjp(sine.op, x)[1])
    first, second = forward(1.0), forward(2.0)
    assert_close([first(1.0), second(1.0)], [np.cos(1), np.cos(2)])
    assert sine.forwards == 2


@pytest.mark.parametrize("vectorized", [False, True])
def test_a_batch_of_pullbacks_may_be_reordered_or_cut(vectorized, custom_op):
    sine, x = Sine(custom_op, vectorized=vectorized), normal(4, 2)
    for pick in (slice(None, None, -1), slice(2)):
        pullbacks = jax.vmap(lambda x: jax.vjp(sine.op, x)[1])(x)
        picked = jax.tree.map(lambda leaf, pick=pick: leaf[pick], pullbacks)
        assert_close(jax.vmap(lambda pullback: pullback(jnp.ones(2)))(picked), np.cos(x[pick]))


def test_nothing_is_saved_without_a_backward_to_come(sine, run):
    sine.op.def_tangent(lambda tangents, x: tangents[0] * np.cos(x))
    jax.block_until_ready(run(sine.op)(1.0))
    jax.block_until_ready(run(lambda x: jax.jvp(sine.op, (x,), (x,)))(1.0))
    jax.block_until_ready(jax.jit(lambda x: jax.vjp(sine.op, x)[0])(1.0))
    assert (sine.forwards, len(sine.alive)) == (3, 0)


@pytest.mark.parametrize("max_saved", [0, 2])
def test_past_max_saved_forward_runs_again(max_saved, custom_op):
    sine = Sine(custom_op, max_saved=max_saved)
    assert_same_function(scanned(sine.op), scanned(jnp.sin), normal(3))
    assert sine.forwards == 10 - max_saved


def test_memory_stays_flat():
    steps, sine = 4200, Sine(jaxops.custom_op)
    train = jax.grad(jax.checkpoint(sine.op))
    lax.fori_loop(0, steps, lambda _, x: x - 0.1 * train(x), 1.0).block_until_ready()
    assert not sine.alive

    def abandon(x, _):
        return jax.vjp(sine.op, x)

    jax.block_until_ready(lax.scan(abandon, 1.0, length=steps))
    assert len(sine.alive) == 4096


def test_large_abandoned_state_is_bounded_in_bytes(custom_op):
    sine = Sine(custom_op, ballast=8 << 20)
    pullbacks = [jax.vjp(sine.op, 1.0)[1] for _ in range(50)]
    assert len(sine.alive) == 256 // 8
    del pullbacks
    assert not sine.alive


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda ctx: ctx.array.fill(0), "read-only"),
        (lambda ctx: ctx.nested["k"][0].fill(0), "read-only"),
        (lambda ctx: setattr(ctx, "array", 0), "ctx is read-only after forward"),
        (lambda ctx: ctx.arrray, "ctx has no `arrray`; forward saved array, nested"),
    ],
)
def test_backward_only_reads_ctx(misuse, message, custom_op, run):
    mine = np.ones(2)

    @custom_op
    def op(x, *, ctx):
        ctx.array, ctx.nested = mine, {"k": (mine,)}
        return x

    op.def_backward(lambda grad, ctx: misuse(ctx))
    assert_fails(run(jax.grad(op)), 1.0, match=message, raises=(AttributeError, ValueError))
    assert mine.flags.writeable


def test_forward_may_ask_what_is_worth_saving(custom_op, run):
    asked = []

    @custom_op
    def op(a, b, *, ctx, needs_grad):
        asked.append(needs_grad)
        ctx.factors = b if needs_grad[0] else 0, a if needs_grad[1] else 0
        return a * b

    op.def_backward(lambda grad, ctx: [grad * factor for factor in ctx.factors])
    assert run(op)(2.0, 3.0) == 6
    assert run(jax.value_and_grad(jax.checkpoint(op), 1))(2.0, 3.0) == (6, 2)
    assert sorted(asked) == [(False, False), (False, False), (False, True)]
    assert run(jax.grad(lambda b: jax.value_and_grad(op)(2.0, b)[0]))(3.0) == 2


def test_a_factorisation_on_ctx(custom_op):
    @custom_op(signature="(n,n),(n)->(n)")
    def solve(a, b, *, ctx):
        ctx.lu = scipy.linalg.lu_factor(a)
        return scipy.linalg.lu_solve(ctx.lu, b)

    @solve.def_backward
    def _(grad, output, ctx):
        gb = scipy.linalg.lu_solve(ctx.lu, grad, trans=1)
        return -np.outer(gb, output), gb

    a = normal(5, 3, 3) + 4 * np.eye(3, dtype=np.float32)
    assert_same_function(jax.vmap(solve), jax.vmap(jnp.linalg.solve), a, normal(5, 3))


@pytest.mark.parametrize("static", [Token, lambda: np.ones(2)])
@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.sweep
def test_ops_and_their_static_objects_are_freed(static, traced, transport, run):
    def forward(x, *, thing):
        return 2 * x

    def use(op, thing):
        step = run(lambda x: value_and_grads(jax.vmap(lambda x: op(x, thing=thing)), x))
        jax.block_until_ready(step(normal(3)))

    op, thing = jaxops.custom_op(forward, transport=transport), static()
    op.def_backward(lambda grad, thing: 2 * grad, traced=traced)
    use(op, thing)
    use(op, "plain")
    watched = [weakref.ref(thing), weakref.ref(forward)]
    del thing
    jax.block_until_ready(jax.jit(lambda: 0)())  # XLA frees callbacks on a later call.
    gc.collect()
    assert watched[0]() is None
    del op, forward
    gc.collect()
    assert watched[1]() is None


@pytest.mark.parametrize("container", [list, collections.deque])
def test_each_row_of_a_jacobian_has_its_own_containers(container, custom_op, run):
    @custom_op
    def square(x, *, ctx):
        ctx.parts = collections.OrderedDict(tape=container([x, 2]))
        return x * x

    @square.def_backward
    def _(grad, ctx):
        assert not ctx.parts["tape"][0].flags.writeable
        while ctx.parts["tape"]:
            grad = grad * ctx.parts["tape"].pop()
        return grad

    assert_close(run(jax.jacrev(square))(normal(3)), np.diag(2 * normal(3)))
