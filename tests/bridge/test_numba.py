import collections
import functools
import gc
import logging
import pathlib
import tracemalloc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from support import assert_close, assert_fails, assert_same_function, normal, value_and_grads

import jaxops
from jaxops._bridge.backends.numba import frame

numba = pytest.importorskip("numba")


@pytest.fixture(autouse=True)
def on_the_cpu():
    """Only there is the call native. test_backends.py runs Numba on the default device."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def is_native(fn, *args):
    text = jax.jit(fn).lower(*args).as_text()
    return "jaxops_numba" in text and "callback" not in text


@numba.njit
def weigh(w, x, *, shift=0.0, scale=1.0):
    x += shift  # Must not reach the caller's array, nor the next element's.
    w *= scale
    return w * x, np.argmax(x)


@numba.njit
def weigh_backward(grad, x, needs_grad, w, *, scale, shift):
    return (grad[0] * (x + shift) * scale if needs_grad[0] else None), grad[0] * w * scale


def make_weigh(**options):
    op = jaxops.custom_op(weigh, signature="(n),(n)->(n),()", out_dtype=(None, np.int32), **options)
    op.def_backward(weigh_backward)
    return op


WEIGH = make_weigh()


@pytest.mark.sweep
def test_statics_several_results_and_batches(transport, run):
    op = WEIGH if transport == "auto" else make_weigh(transport=transport)
    w, x = jnp.asarray(normal(3)), jnp.asarray(normal(2, 4, 3))

    def fn(w, x):
        return jax.vmap(lambda x: op(w, x, scale=2.0, shift=0.5)[0], 1, 1)(x)

    assert_same_function(fn, lambda w, x: 2 * w[None, None] * (x + 0.5), w, x, wrap=run)
    assert_close(run(op)(w, x)[1], np.argmax(x, -1))
    assert_close((w, x), (normal(3), normal(2, 4, 3)))
    assert is_native(lambda w, x: value_and_grads(fn, w, x), w, x) == (transport == "auto")


def test_no_python_runs(caplog):
    step = jax.jit(lambda w, x: value_and_grads(lambda w, x: WEIGH(w, x)[0], w, x))
    with caplog.at_level(logging.DEBUG, "jaxops"):
        jax.block_until_ready([step(normal(3), normal(2, 3)), WEIGH(normal(3), normal(2, 3))])
    assert not caplog.messages


def test_compiles_once_for_each_dtype_and_rank():
    from jaxops._bridge.backends.numba.handler import handlers

    fresh = numba.njit(weigh.py_func)
    for shape, scale in (((3,), 1.0), ((5,), 2.0), ((2, 4), 3.0), ((0, 2, 7), 4.0)):
        x = normal(*shape)
        op = jaxops.custom_op(fresh, signature="(n),(n)->(n),()", out_dtype=(None, np.int32))
        assert_close(jax.jit(functools.partial(op, scale=scale))(x, x)[0], scale * x * x)
    assert sum(fresh in h.key for h in handlers.values()) == len(fresh.signatures) == 1


def test_vectorized_with_a_shared_input_and_host_dtype():
    @jaxops.custom_op(vectorized=True, host_dtype=np.float64)
    @numba.njit
    def op(a, b):
        return (a * b + 1e9) - 1e9

    @op.def_backward
    @numba.njit
    def _(grad, a, b, input_shapes):
        return grad * b, grad * a * np.ones(input_shapes[1])

    a, b = normal(4, 3), normal(3)
    assert_same_function(jax.vmap(op, (0, None)), lambda a, b: a * b[None], a, b)
    assert is_native(lambda a, b: value_and_grads(jax.vmap(op, (0, None)), a, b), a, b)


def test_zero_copy_and_tangents():
    @jaxops.custom_op(zero_copy=True)
    @numba.njit
    def op(a, b, *, out):
        for i in range(len(a)):
            out[i] = a[i] * b[i]

    @op.def_backward
    @numba.njit
    def _(grad, a, b, out):
        for i in range(len(a)):
            out[0][i], out[1][i] = grad[i] * b[i], grad[i] * a[i]

    @op.def_tangent
    @numba.njit
    def _(tangents, a, b, out):
        for i in range(len(a)):
            out[i] = tangents[0][i] * b[i] + a[i] * tangents[1][i]

    def derivatives(f, a, b):
        return value_and_grads(jax.vmap(f, (0, None)), a, b), jax.jacfwd(f)(a[0], b)

    a, b = normal(4, 3), normal(3)
    assert_close(jax.jit(derivatives, static_argnums=0)(op, a, b), derivatives(jnp.multiply, a, b))
    assert is_native(lambda: derivatives(op, a, b))


def test_statics_of_many_kinds_tuples_and_scalars():
    @jaxops.custom_op(signature="(),()->()")
    @numba.njit
    def op(pair, missing, *, table, mode, span):
        if missing is not None or mode != "sum":
            raise ValueError
        return pair[0].item() * table[span[0]] + pair[1].item() * (span[1] - 2**40)

    def fn(a, b):
        return op((a, b), None, table=np.arange(3.0)[::-1], mode="sum", span=(0, 2**40 + 3))

    a, b = normal(4), normal(4, seed=1)
    assert_close(jax.jit(fn)(a, b), 2 * a + 3 * b)
    assert is_native(fn, a, b)


@numba.njit
def fussy(x):
    if x[0] < 0:
        raise ValueError("negative: " + str(int(x[0])))
    return (x[:1] if x[0] == 1 else x).astype(np.int64) * 100


def test_faults_at_run_time_arrive_with_their_messages(run):
    op = jaxops.custom_op(fussy, out_dtype=np.int16, signature="(n)->(n)")
    good = np.full((2, 3), 2, np.int32)
    for first, message in (
        (-7, "negative: -7"),
        (1, r"shape \(1,\), not \(3,\)"),
        (999, "does not fit int16"),
    ):
        bad = good.copy()
        bad[1, 0] = first
        assert_fails(run(op), bad, match=message, raises=(OverflowError, ValueError))
        assert_close(run(op)(good), 100 * good)
    assert is_native(op, good)
    with pytest.raises(ValueError, match="negative"):
        op(-good)


@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        (lambda x: x.sum(), {}, r"has shape \(\), not \(3,\)"),
        (lambda x: (x, x), {}, "returned a tuple of 2"),
        (lambda x: x * 1j, {}, "float32 cannot hold"),
        (lambda x, out: x.fill(0), {"zero_copy": True}, "readonly|read-only"),
    ],
)
def test_the_other_guarantees_hold(fn, options, message):
    assert_fails(
        jax.jit(jaxops.custom_op(numba.njit(fn), **options)),
        normal(3),
        match=message,
        raises=(TypeError, numba.TypingError, ValueError),
    )


def test_ctx_is_refused():
    with pytest.raises(TypeError, match="Return what backward needs"):
        jaxops.custom_op(numba.njit(lambda x, ctx: x))


def test_half_precision_takes_the_callback():
    op = jaxops.custom_op(numba.njit(lambda x: x + x), host_dtype=np.float32)
    assert jax.jit(op)(jnp.ones(2, jnp.bfloat16)).tolist() == [2, 2]


@pytest.mark.parametrize("kind", ["Explicit", "Auto"])
def test_on_a_mesh(kind, make_mesh):
    w, x = normal(3), normal(8, 3)
    expected = value_and_grads(lambda w, x: w[None] * x, w, x)
    make_mesh(kind)
    cotangent, x = jax.device_put((normal(8, 3, seed=7), x), P("i"))

    def both(w, x, cotangent):
        y, pullback = jax.vjp(lambda w, x: WEIGH(w, x)[0], w, x)
        return y, pullback(cotangent)

    assert_close(jax.jit(both)(w, x, cotangent), expected)
    assert is_native(both, w, x, cotangent)


def test_two_devices_run_side_by_side():
    flags = np.zeros(2, np.int64)
    address = flags.ctypes.data
    from jaxops._bridge.backends.numba.runtime import pointer

    @numba.extending.intrinsic
    def load(_, at):
        def build(context, builder, signature, args):
            target = builder.inttoptr(args[0], context.get_value_type(numba.int64).as_pointer())
            return builder.load_atomic(target, "seq_cst", 8)

        return numba.int64(numba.int64), build

    @jaxops.custom_op
    @numba.njit
    def meet(me):
        numba.carray(pointer(address), 2, np.int64)[me[0]] = 1
        for _ in range(10**10):
            if load(address + 8 * (1 - me[0])):
                return np.ones(1, np.int32)
        return np.zeros(1, np.int32)

    mesh = jax.make_mesh(
        (2,), ("i",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2]
    )
    both = jax.jit(jax.shard_map(meet, mesh=mesh, in_specs=P("i"), out_specs=P("i")))
    assert both(np.arange(2)).tolist() == [1, 1]


HEADER = pathlib.Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("XLA_FFI_Args args;", "int64_t added; XLA_FFI_Args args;"),
        ("void* data;", "void* bytes;"),
        ("int64_t rank;", "int rank;"),
        ("int64_t rank;", "Novel rank;"),
        ("XLA_FFI_API_MAJOR 0", "XLA_FFI_API_MAJOR 1"),
        (HEADER, ""),
    ],
    ids=range(6),
)
def test_a_changed_call_frame_is_not_recognised(old, new):
    assert frame.minor_version(HEADER) is not None
    assert frame.minor_version(HEADER.replace(old, new)) is None


def test_an_unrecognised_call_frame_takes_the_callback(monkeypatch):
    monkeypatch.setattr(frame, "installed_minor_version", lambda: None)
    op, x = make_weigh(), normal(3)
    assert not is_native(op, x, x)
    assert_close(jax.jit(op)(x, x)[0], x * x)


def test_outside_jit_a_static_array_is_read_afresh_and_not_kept():
    op = jaxops.custom_op(numba.njit(lambda x, *, w: x * w))
    w = np.ones(2, np.float32)
    for value in (1, 5):
        w[:] = value
        assert_close(jax.vmap(functools.partial(op, w=w))(normal(3, 2)), value * normal(3, 2))
    kept = weakref.ref(w)
    del w
    gc.collect()
    assert kept() is None


def test_equal_statics_of_other_types_are_told_apart():
    op = jaxops.custom_op(numba.njit(lambda x, *, pair: x * pair.base**pair.power))
    Pair = collections.namedtuple("Pair", ["base", "power"])
    results = [jax.jit(functools.partial(op, pair=Pair(base, -1)))(np.ones(1)) for base in (2, 2.0)]
    assert_close(results, [np.zeros(1), np.full(1, 0.5)])


def test_a_failure_frees_the_bridges_copies():
    op, x = jaxops.custom_op(fussy, out_dtype=np.int32), np.full(1 << 20, -1, np.int32)
    for fn in (op, jax.jit(op)):
        assert_fails(fn, x, match="negative", raises=ValueError)
        tracemalloc.start()
        for _ in range(5):
            assert_fails(fn, x, match="negative", raises=ValueError)
        gc.collect()
        leaked, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert leaked < 2 * x.nbytes


@numba.njit(parallel=True)
def in_parallel(x):
    return x + 1


@pytest.mark.parametrize(
    ("fn", "has_parallel_loop"),
    [(numba.njit(parallel=True)(lambda x: x), False), (numba.njit(lambda x: in_parallel(x)), True)],
)
@pytest.mark.filterwarnings("ignore::numba.NumbaPerformanceWarning")  # Nothing to parallelise.
def test_parallel_code_avoids_the_workqueue(fn, has_parallel_loop):
    op, x = jaxops.custom_op(fn), normal(3)
    assert_close(jax.jit(op)(x), x + has_parallel_loop)
    assert is_native(op, x) != (has_parallel_loop and numba.threading_layer() == "workqueue")


def test_a_program_does_not_depend_on_what_was_lowered_before():
    def text():
        return jax.jit(lambda w, x: make_weigh()(w, x)).lower(normal(3), normal(5, 3)).as_text()

    first = text()
    jax.jit(WEIGH).lower(normal(7), normal(7))
    assert text() == first


def test_an_old_numba_is_refused(monkeypatch):
    monkeypatch.setattr(numba, "version_info", numba.version_info._replace(short=(0, 66)))
    with pytest.raises(ImportError, match=r"Numba 0\.67"):
        jaxops.custom_op(weigh)


def test_an_array_in_an_exception_stays_readable():
    @jaxops.custom_op
    @numba.njit
    def positive(x):
        if x[0] < 0:
            raise ValueError("negative", x)
        return x

    with pytest.raises(ValueError, match="negative") as caught:
        positive(-jnp.ones(3))
    assert_close(caught.value.args[1], -np.ones(3))
