"""Declaring an op and calling it: inputs, results and static parameters."""

import collections
import copy
import functools
import inspect
import logging
import sys
import threading

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
import scipy.special
from support import assert_close, assert_same_function, compilations, devices, normal

import jaxops
from jaxops import DType


def test_keeps_name_docstring_and_signature():
    @jaxops.custom_op
    def square(x, *, power=2, ctx):
        """Squares."""
        return x**power

    assert (square.__name__, square.__doc__) == ("square", "Squares.")
    assert str(inspect.signature(square)) == "(x, *, power=2)"
    assert copy.deepcopy(square) is square
    assert_close(square(jnp.arange(3.0)), np.array([0, 1, 4]))


class Doubler:
    def __call__(self, x):
        return 2 * x

    def method(self, x):
        return 2 * x


@pytest.mark.parametrize(
    "fn",
    [
        scipy.special.erf,
        np.sin,
        np.sort,
        abs,
        functools.partial(np.roll, shift=1),
        Doubler(),
        Doubler().method,
    ],
)
def test_any_callable(fn, custom_op, run):
    x = normal(4)
    assert_close(run(custom_op(fn))(x), fn(x))


def test_a_ufuncs_input_has_numpys_name(custom_op):
    sin = custom_op(np.sin)
    sin.def_backward(lambda grad, x: grad * np.cos(x))
    assert_same_function(sin, jnp.sin, normal(3))


def test_pytrees_in_and_out(custom_op, run):
    Pair = collections.namedtuple("Pair", "low high")

    @custom_op(infer=lambda p, x: {"sum": x, "pair": Pair(x, p["w"][0])})
    def op(p, x):
        assert p["none"] is None
        return {"sum": p["w"][1] + x, "pair": Pair(x * x, 3 * p["w"][0])}

    @op.def_backward
    def _(grad, x):
        gp = {"w": (3 * grad["pair"].high, grad["sum"]), "none": None}
        return gp, grad["sum"] + 2 * x * grad["pair"].low

    def reference(p, x):
        return {"sum": p["w"][1] + x, "pair": Pair(x * x, 3 * p["w"][0])}

    p = {"w": [normal(2), normal(3, seed=1)], "none": None}
    assert_same_function(op, reference, p, normal(3), wrap=run)


def test_integer_inputs_and_results(custom_op, run):
    @custom_op(signature="(n),(k)->(k),()", out_dtype=(DType.UNKNOWN, np.int32))
    def take(x, index):
        return x[index], x.argmax()

    @take.def_backward
    def _(grad, index, needs_grad, input_shapes):
        assert grad[1].dtype == np.int32 and grad[1] == 0
        assert (needs_grad, input_shapes) == ((True, False), ((4,), (3,)))
        return np.bincount(index, grad[0], input_shapes[0][0]), None

    x, index = normal(4), jnp.array([3, 0, 3])
    assert run(take)(x, index)[1] == x.argmax()
    assert_same_function(lambda x: take(x, index)[0], lambda x: jnp.take(x, index), x, wrap=run)


def test_an_integer_result_needs_no_rule(custom_op, run):
    order = custom_op(lambda x: np.argsort(x), out_dtype=np.int32)
    assert_same_function(lambda x: jnp.take(x, order(x)), jnp.sort, normal(5), wrap=run)


@pytest.mark.parametrize(
    ("args", "dtype"),
    [
        ((jnp.ones(2, jnp.bfloat16), 2.0), jnp.bfloat16),
        ((jnp.ones(2, jnp.float16), jnp.ones(2)), jnp.float32),
        ((jnp.ones(2, int), jnp.ones(2)), jnp.float32),
        ((jnp.ones(2), 2j), jnp.complex64),
        ((np.ones(2), np.ones(2)), jnp.float32),
        ((jnp.ones(2, jnp.uint8), 2), jnp.uint8),
        ((True, False), bool),
    ],
)
def test_default_dtype_is_promoted(args, dtype, custom_op, run):
    result = run(custom_op(lambda a, b: a * b))(*args)
    assert result.dtype == dtype
    assert_close(result, np.asarray(args[0]) * np.asarray(args[1]))


@pytest.mark.parametrize("dtype", [np.float64, np.complex128, np.int64])
def test_64_bits_survive_on_any_thread(dtype, custom_op, x64):
    op = custom_op(lambda x: x + 1)
    x = np.full((300, 300), 2**40 + 1, dtype)
    # A program this large is handed to XLA's own threads.
    first, second = jax.jit(lambda x: (op(x + x.T), op(x[0, 0])))(x)
    np.testing.assert_array_equal(first, 2 * x + 1)
    assert second == x[0, 0] + 1


def test_host_dtype(custom_op, run):
    seen = []

    @custom_op(host_dtype=np.float64)
    def op(x, z, n, *, ctx):
        seen.append((x.dtype, z.dtype, n.dtype))
        ctx.exact = x / 3
        return (x + 1e9) - 1e9 + 0 * z

    @op.def_backward
    def _(grad, output, x, ctx):
        seen.append((x.dtype, grad.dtype, ctx.exact.dtype))
        assert output.dtype == np.complex128
        return grad.real, None, None

    x = normal(3)
    assert_same_function(lambda x: op(x, 1j, 2).real, lambda x: x, x, wrap=run)
    assert seen == [(np.float64, np.complex128, np.int32), (np.float64, np.complex128, np.float64)]


def test_keys_arrive_as_data(custom_op, run):
    @custom_op
    def noisy(x, key):
        assert (key.dtype, key.shape) == (np.uint32, (2,))
        return x + np.random.default_rng(key).normal(size=x.shape)

    keys = jax.random.split(jax.random.key(0), 3)
    expected = [
        np.random.default_rng(np.array(k)).normal(size=2) for k in jax.random.key_data(keys)
    ]
    assert_close(run(jax.vmap(noisy, (None, 0)))(jnp.zeros(2), keys), np.stack(expected))
    assert_close(run(noisy)(jnp.zeros(2), jax.random.key_data(keys[0])), expected[0])


def test_infer_gets_the_statics_it_names(custom_op, run):
    def infer(x, *, times):
        return jax.ShapeDtypeStruct((times * x.shape[0],), x.dtype)

    tile = custom_op(lambda x, *, times, scale=1: np.tile(x, times) * scale, infer=infer)
    assert_close(run(lambda x: tile(x, times=2, scale=3))(np.arange(2.0)), np.array([0, 3, 0, 3]))


def test_a_static_parameter_can_size_a_result(custom_op):
    top = custom_op(lambda x, *, k: np.sort(x)[-k:], signature="(n)->(k)")
    x = normal(2, 5)
    assert_close(top(x, k=2), np.sort(x)[:, -2:])
    assert top(x, k=3).shape == (2, 3)


def test_statics_are_told_apart_by_type_sign_and_identity(custom_op):
    op = custom_op(lambda x, *, value: x + len(repr(value)))
    for value in (1, True, 1.0, 0.0, -0.0, (1,), (1.0,), [1], [1, 2]):
        assert op(0.0, value=value) == len(repr(value))

    matvec = custom_op(lambda x, *, matrix: matrix @ x)
    for scale in (1, 2):
        matrix = scale * scipy.sparse.eye_array(3)
        assert_close(
            jax.jit(functools.partial(matvec, matrix=matrix))(np.ones(3)), np.full(3, scale)
        )


def test_inputs_by_keyword_and_defaults(custom_op, run):
    @custom_op
    def affine(x, scale=2.0, bias=None, mode="plain"):
        assert mode == "plain"
        return x * scale + (0 if bias is None else bias)

    affine.def_backward(lambda grad, x, scale, mode: (grad * scale, (grad * x).sum(), grad))
    x, bias = normal(3), normal(3, seed=1)
    assert_same_function(affine, lambda x: 2 * x, x, wrap=run)
    assert_same_function(
        lambda x, b: affine(bias=b, x=x), lambda x, b: 2 * x + b, x, bias, wrap=run
    )


def test_any_number_of_inputs(custom_op, run):
    product = custom_op(lambda *xs, **options: np.prod(xs, 0) * options["scale"])
    product.def_backward(lambda grad, output, xs, scale: [grad * output / x for x in xs])
    args = [normal(3, seed=i) for i in range(3)]
    assert_same_function(
        lambda *xs: product(*xs, scale=2), lambda a, b, c: 2 * a * b * c, *args, wrap=run
    )


def test_no_inputs(custom_op, run):
    op = custom_op(lambda *, n: np.arange(n), infer=lambda n: jax.ShapeDtypeStruct((n,), int))
    assert_close(run(lambda: op(n=3))(), np.arange(3))


def test_backward_gets_its_own_forwards_statics(custom_op, run):
    op = custom_op(lambda x, *, is_train: x)
    op.def_backward(lambda grad, is_train: grad * (2 if is_train else 5))

    def both(x):
        _, training = jax.vjp(lambda x: op(x, is_train=True), x)
        _, testing = jax.vjp(lambda x: op(x, is_train=False), x)
        return training(x)[0], testing(x)[0]

    assert run(both)(1.0) == (2, 5)


def test_only_what_backward_names_is_saved(custom_op):
    op = custom_op(lambda a, b: a * b.sum())
    op.def_backward(lambda grad, b: (grad * b.sum(), None))
    _, pullback = jax.vjp(lambda a: op(a, normal(7)), normal(3))
    saved = [x.shape for x in jax.tree.leaves(pullback) if x.dtype == np.float32]
    assert saved == [(7,)]


def test_user_code_owns_its_arrays(custom_op, run):
    kept = []

    @custom_op
    def op(x):
        assert type(x) is np.ndarray
        x *= 2
        kept.append((x, x.copy()))
        return x

    @op.def_backward
    def _(grad, x, output):
        x[...] = output[...] = np.nan
        grad *= 2
        return grad

    x = jnp.asarray(normal(3, 4))
    for fn in (op, jax.vmap(op)):
        assert_same_function(lambda x, fn=fn: fn(fn(x)) * x, lambda x: 4 * x * x, x, wrap=run)
    assert_close(x, normal(3, 4))
    for array, snapshot in kept:
        np.testing.assert_array_equal(array, snapshot)


def test_user_code_may_call_jax_and_is_not_recorded(custom_op, run):
    @custom_op
    def op(x):
        y = jnp.sin(x)
        assert not isinstance(y, jax.core.Tracer)
        return y

    op.def_backward(lambda grad: 7 * grad)
    assert run(jax.grad(op))(1.0) == 7


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x.tolist(),
        lambda x: x.T.copy().T,
        lambda x: x.astype(">f8"),
        lambda x: x.astype(int),
    ],
)
def test_results_of_any_form(make, custom_op, run):
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    chex.assert_trees_all_equal(run(custom_op(make))(x), jnp.asarray(x))


def test_inputs_of_any_layout(custom_op, run):
    op, x = custom_op(lambda x: np.cumsum(x, 1)), normal(5, 6)
    assert_close(run(lambda x: op(x.T[::2, ::-1]))(x), np.cumsum(x.T[::2, ::-1], 1))


def test_empty_arrays(custom_op, run):
    op = custom_op(lambda x: 2 * x)
    op.def_backward(lambda grad: 2 * grad)
    assert_same_function(op, lambda x: 2 * x, normal(0, 3), wrap=run)


def test_nothing_compiles_after_the_first_call(custom_op):
    matrix = scipy.sparse.eye_array(3)
    op = custom_op(lambda x, *, matrix: matrix @ x)
    op.def_backward(lambda grad, matrix: matrix.T @ grad)
    step = jax.value_and_grad(lambda x: jax.vmap(functools.partial(op, matrix=matrix))(x).sum())
    step(normal(2, 3))
    with compilations() as events:
        step(normal(2, 3, seed=1))
    assert not events


def test_a_jitted_caller_traces_once(custom_op):
    op = custom_op(lambda x: 2 * x)
    op.def_backward(lambda grad: 2 * grad)
    step = jax.jit(chex.assert_max_traces(lambda x: jax.grad(op)(x), n=1))
    assert [step(jnp.float32(x)) for x in range(3)] == [2, 2, 2]


def test_disable_jit(custom_op):
    with jax.disable_jit():
        assert isinstance(jax.jit(custom_op(np.sin))(1.0), jax.Array)


def test_results_stay_on_the_inputs_device(custom_op, run):
    device = devices(2)[1]
    assert run(custom_op(np.sin))(jax.device_put(normal(2), device)).devices() == {device}


def test_eager_results_follow_jaxs_settings(custom_op, make_mesh):
    op, x = custom_op(lambda x: x * np.nan), jnp.ones(2)
    assert (op(x).committed, jax.typeof(op(x))) == (False, jax.typeof(x))
    with jax.default_device(device := devices(2)[1]):
        assert op(x).devices() == {device}
    with jax.default_device(device):
        elsewhere = jnp.ones(2) * 2
    assert op(elsewhere).devices() == jnp.sin(elsewhere).devices() != {device}
    with pytest.raises(ValueError, match="incompatible devices"):
        custom_op(np.add)(*(jax.device_put(x, device) for device in devices(2)))
    mesh = make_mesh("Explicit")
    assert op(x).sharding.mesh == mesh


def test_the_ops_name_shows(custom_op, run):
    @custom_op
    def unlucky(x):
        return x * np.nan

    unlucky.def_backward(lambda grad: grad)
    step = jax.jit(jax.value_and_grad(unlucky))
    assert "unlucky.forward" in str(jax.make_jaxpr(step)(1.0))
    assert "unlucky.backward" in step.lower(1.0).compile().as_text()
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="'unlucky', forward"):
        run(unlucky)(1.0)


def test_the_profiler_shows_the_ops_name(tmp_path):
    step = jax.jit(jaxops.custom_op(scipy.special.dawsn))
    step(normal(3))
    with jax.profiler.trace(tmp_path):
        step(normal(3)).block_until_ready()
    (path,) = tmp_path.rglob("*.xplane.pb")
    planes = jax.profiler.ProfileData.from_file(str(path)).planes
    events = [event for plane in planes for line in plane.lines for event in line.events]
    assert any("dawsn_forward" in event.name for event in events)


def test_the_option_picks_the_transport(custom_op, transport):
    x = jax.device_put(normal(2), jax.devices("cpu")[0])
    text = jax.jit(custom_op(np.sin)).lower(x).as_text()
    assert ("xla_buffer_python_cpu_callback" in text) == (transport == "auto")


def test_logs_only_at_debug(custom_op, run, caplog):
    threads = []
    op = custom_op(lambda x: threads.append(threading.current_thread().name) or x)
    op.def_backward(lambda grad: threads.append(threading.current_thread().name) or grad)
    step = run(jax.value_and_grad(op))
    with caplog.at_level(logging.INFO, "jaxops"):
        jax.block_until_ready(step(1.0))
    assert not caplog.messages
    with caplog.at_level(logging.DEBUG, "jaxops"):
        jax.block_until_ready(step(1.0))
    assert sorted(m.split(" on thread ")[0] for m in caplog.messages) == [
        "<lambda>: backward pass",
        "<lambda>: forward pass",
    ]
    assert [m.split(" on thread ")[1] for m in caplog.messages] == threads[2:]


@pytest.mark.parametrize("dtype", [jnp.int4, jnp.float4_e2m1fn])
def test_numbers_narrower_than_a_byte(dtype, custom_op, run):
    op, values = custom_op(lambda x: x[::-1]), np.tile(np.float32([-4, -1, 0, 2, 3]), 999)
    result = run(lambda x: op(x.astype(dtype)).astype(np.float32))(values)
    np.testing.assert_array_equal(result, values[::-1])


def test_a_float_default_stays_as_it_was_written(custom_op, run):
    op = custom_op(lambda x, tiny=1e-300: np.log(x + tiny), signature="()->()", host_dtype=float)
    op.def_backward(lambda grad, x, tiny: grad / (x + tiny))
    assert_close(run(op)(0.0), np.log(1e-300))
    assert_close(run(jax.grad(op))(4.0), 0.25)


def test_a_static_may_have_any_name(custom_op, run):
    op = custom_op(lambda x, **words: x * words["a b"] + words["lambda"])
    assert run(lambda x: op(x, **{"a b": 2, "lambda": 1}))(3.0) == 7


@pytest.mark.parametrize("wrap", [lambda gradient: gradient, lambda gradient: (gradient,)])
@pytest.mark.parametrize("container", [list, tuple])
def test_the_gradient_of_a_sequence_of_one(container, wrap, custom_op, run):
    op = custom_op(lambda xs: 2 * xs[0])
    op.def_backward(lambda grad: wrap(container([2 * grad])))
    assert_same_function(op, lambda xs: 2 * xs[0], container([normal(3)]), wrap=run)


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self


class ReadOnly(dict):
    def __setitem__(self, key, value):
        raise TypeError("read-only")


class Bunch(tuple):
    """As SciPy's results are: a tuple with further attributes."""


class Matrix(scipy.sparse.csr_array):
    pass


def unusual_statics():
    """A static value, a matrix whose first element is in it, and how to read that from it."""
    array = np.ones((1, 1))
    dok, matrix, bunch = scipy.sparse.dok_array(array), Matrix(array), Bunch([array])
    bunch.again = array
    window = np.lib.stride_tricks.sliding_window_view(array, (1, 1))
    records = array.view([("a", float, (1, 1))])
    return {
        "record": (records[0, 0], array, lambda w: w["a"]),
        "dok": (dok, dok, lambda w: w),
        "sparse subclass": (matrix, matrix, lambda w: w),
        "window": (window, array, lambda w: w[0, 0]),
        "attributes": (Attributes(a=array), array, lambda w: w.a),
        "read-only dict": (ReadOnly(a=array), array, lambda w: w["a"]),
        "bunch": (bunch, array, lambda w: w.again),
    }


@pytest.mark.parametrize("name", unusual_statics())
def test_subclasses_and_views_count_as_they_were_at_the_call(name, run):
    static, matrix, read = unusual_statics()[name]
    op = jaxops.custom_op(lambda x, *, w: x * float(read(w)[0, 0]))

    def calls(x):
        results = []
        for value in (1, 2, 3):
            matrix[0, 0] = value
            results.append(op(x, w=static))
        return jnp.stack(results)

    assert_close(run(calls)(jnp.float32(1)), np.float32([1, 2, 3]))


@pytest.mark.skipif(sys.version_info < (3, 14), reason="Annotations are evaluated at once.")
def test_annotations_that_only_a_type_checker_can_resolve():
    def double(x: Unimported) -> Unimported:  # noqa: F821
        return 2 * x

    def backward(grad: Unimported):  # noqa: F821
        return 2 * grad

    op = jaxops.custom_op(double)
    op.def_backward(backward)
    assert jax.jit(op)(1.0) == jax.grad(op)(1.0) == 2
