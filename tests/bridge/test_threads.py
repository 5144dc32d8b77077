import threading
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import (
    assert_close,
    assert_fails,
    assert_same_function,
    devices,
    normal,
    value_and_grads,
    within,
)


@pytest.fixture
def pool():
    with ThreadPoolExecutor(1, "pinned") as pool:
        yield pool


def test_unsafe_code_is_right_by_default(custom_op):
    scratch = {}

    def unsafe_double(x):
        scratch["x"] = x
        time.sleep(1e-4)
        return 2 * scratch["x"]

    op = custom_op(unsafe_double)
    op.def_backward(unsafe_double)
    step = jax.value_and_grad(lambda x: op(x) * x)
    steps = [step, jax.jit(step)]

    def work(index):
        for value in range(100 * index, 100 * index + 20):
            x = jax.device_put(np.float32(value), devices(4)[index % 4])
            assert steps[value % 2](x) == (2 * value**2, 4 * value)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(8)))


def test_unsafe_code_is_right_on_four_devices_at_once(custom_op, make_mesh):
    scratch = {}

    @custom_op
    def op(x):
        scratch["x"] = x
        time.sleep(5e-3)
        return scratch["x"]

    make_mesh("Explicit")
    x = jax.device_put(normal(8), jax.P("i"))
    assert_close(jax.jit(jax.vmap(op))(x), normal(8))


def test_thread_safe_calls_overlap(custom_op, run):
    barrier = threading.Barrier(2, timeout=20)
    op = run(custom_op(lambda x: x + 0 * barrier.wait(), thread_safe=True))
    with ThreadPoolExecutor(2) as threads:
        xs = [jax.device_put(1.0, device) for device in devices(2)]
        assert list(threads.map(lambda x: float(op(x)), xs)) == [1, 1]


@pytest.mark.parametrize("max_saved", [0, None])
def test_a_batch_runs_side_by_side(max_saved, custom_op, run):
    barrier = threading.Barrier(2, timeout=20)
    with ThreadPoolExecutor(2) as pool:

        @custom_op(thread_safe=True, executor=pool, max_saved=max_saved)
        def op(x, w, *, ctx):
            barrier.wait()
            ctx.x = x
            return x * w

        op.def_backward(lambda grad, w, ctx: (grad * w + 0 * barrier.wait(), grad * ctx.x))
        batched, reference = jax.vmap(op, (0, None)), jax.vmap(jnp.multiply, (0, None))
        assert_same_function(batched, reference, normal(150, 2), normal(2), wrap=run)


@pytest.mark.parametrize("thread_safe", [False, True])
def test_one_thread_runs_every_call(thread_safe, custom_op, run, pool):
    names = set()

    @custom_op(executor=pool, thread_safe=thread_safe, max_saved=0)
    def op(x, *, ctx):
        names.add(threading.current_thread().name)
        if (x > 100).any():
            raise KeyError("too big")
        return x

    op.def_backward(lambda grad, ctx: names.add(threading.current_thread().name) or grad)
    for fn in (op, jax.vmap(op)):
        assert_fails(run(fn), jnp.array([1.0, 101.0, 2.0]), match="too big", raises=KeyError)
        jax.block_until_ready(run(lambda x, fn=fn: value_and_grads(fn, x))(normal(3)))
    assert names == {"pinned_0"}
    with pytest.raises(KeyError):
        op(101.0)


def test_the_pools_threads_get_the_callers_default_device(custom_op, pool):
    op, device = (
        custom_op(lambda x: x + jnp.ones(()).device.id, executor=pool),
        devices(2)[1],
    )
    with jax.default_device(device):
        assert op(0.0) == device.id


def test_the_pools_own_thread_may_call_the_op(custom_op, pool):
    op = custom_op(lambda x: 2 * x, executor=pool)
    assert pool.submit(op, 1.0).result(20) == 2


@pytest.mark.parametrize("pinned", [False, True])
def test_an_op_may_call_itself(pinned, custom_op, run, pool):
    @custom_op(executor=pool if pinned else None)
    def factorial(n):
        return n * inner(n - 1) if n > 1 else n

    inner = run(factorial)
    assert within(60, lambda: inner(np.float32(4))) == 24


def heavy(op):
    """A program that XLA hands to its own threads."""
    return jax.jit(lambda x: op(x @ x / len(x)) * op(x.T @ x / len(x)))


def test_an_op_may_call_itself_from_another_thread(custom_op):
    @custom_op
    def op(x):
        return program(x * 0) + 1 if x.any() else x + 1

    program = heavy(op)
    assert_close(
        within(60, lambda: program(np.ones((200, 200), np.float32))), np.full((200, 200), 4)
    )


def test_a_pinned_op_that_calls_itself_from_another_thread_does_not_hang(custom_op, pool):
    @custom_op(executor=pool)
    def op(x):
        return program(x * 0) + 1 if x.any() else x + 1

    program = heavy(op)
    try:
        result = within(60, lambda: program(np.ones((200, 200), np.float32)))
    except jax.errors.JaxRuntimeError as error:
        assert "only thread is waiting for this call" in str(error)
    else:
        assert_close(result, np.full((200, 200), 4))


def test_ops_that_wait_for_each_other_fail_instead_of_hanging(custom_op):
    barrier = threading.Barrier(2, timeout=20)

    def calling(other):
        return custom_op(lambda x: ops[other](x * 0 * barrier.wait()) if x else x)

    ops = [calling(1), calling(0)]
    with ThreadPoolExecutor(2) as threads:
        errors = [future.exception(30) for future in [threads.submit(op, 1.0) for op in ops]]
    assert sum("waiting for each other" in str(error) for error in errors) == 1
    assert None in errors


def test_a_worker_may_reuse_its_result_buffer(custom_op, run):
    local = threading.local()

    def into_scratch(values):
        scratch = vars(local).setdefault("scratch", np.empty((2, 4), np.float32))
        scratch[...] = values
        return scratch

    with ThreadPoolExecutor(2) as pool:
        op = custom_op(lambda x, w: into_scratch(x * w)[0], thread_safe=True, executor=pool)
        op.def_backward(lambda grad, x, w: tuple(into_scratch([grad * w, grad * x])))
        fn, args = jax.vmap(op, (0, None)), (normal(200, 4), normal(4))
        assert_same_function(fn, lambda x, w: x * w[None], *args, wrap=run)
