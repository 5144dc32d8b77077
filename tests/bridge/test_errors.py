"""Each mistake gets an error that names the op, the argument and the remedy."""

import concurrent.futures
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from support import assert_close, assert_fails, normal

import jaxops

X = normal(3)


@pytest.mark.parametrize(
    ("result", "options", "message"),
    [
        (np.ones(2), {}, r"the result has shape \(2,\), not \(3,\).*`signature` or `infer`"),
        (1.0, {}, r"has shape \(\), not \(3,\)"),
        (np.ones((1, 3)), {}, r"has shape \(1, 3\)"),
        (None, {}, "the result is None"),
        ((X, X), {}, "returned a tuple of 2, but the op declares 'the result'"),
        (X, {"signature": "(n)->(n),(n)"}, "returned one ndarray"),
        ([X, X, X], {"signature": "(n)->(n),(n)"}, "returned a list of 3"),
        (X * 1j, {}, "complex64, which float32 cannot hold"),
        (X, {"out_dtype": np.int32}, "float32, which int32 cannot hold"),
        (X.astype(jnp.bfloat16), {"out_dtype": np.int32}, "bfloat16, which int32 cannot hold"),
        ([0, 1, 2], {"out_dtype": bool}, "which bool cannot hold"),
        ([0, 1, 2**31], {"out_dtype": np.int64}, "holds 2147483648, which does not fit int32"),
        ([0, -1, 2], {"out_dtype": np.uint8}, "holds -1, which does not fit uint8"),
        (["a", "b", "c"], {}, "Return a dense array"),
        (scipy.sparse.eye_array(3), {}, "Return a dense array"),
        ([1, [2], 3], {}, "not a rectangular array"),
        (np.ma.masked_less(X, 0), {}, "mask"),
    ],
)
def test_a_wrong_result(result, options, message, custom_op, run):
    def wrong(x):
        return result

    op = run(custom_op(wrong, **options))
    assert_fails(
        op,
        X,
        match=f"custom op 'wrong', forward pass: .*{message}",
        raises=(OverflowError, TypeError, ValueError),
    )


@pytest.mark.parametrize(
    ("gradients", "message"),
    [
        ((X, None), "the gradient of `b` is None. It is needed"),
        (None, "the gradient of `a` is None"),
        (X, r"returned one ndarray, but the inputs are \('a', 'b'\)"),
        ((X, X, X), "returned a tuple of 3"),
        ((X, X[:1]), r"the gradient of `b` has shape \(1,\), not \(3,\)"),
        ((X * 1j, X), "the gradient of `a` has dtype complex64.*real part"),
    ],
)
@pytest.mark.parametrize("traced", [False, True])
def test_a_wrong_gradient(gradients, message, traced, custom_op, run):
    op = custom_op(lambda a, b: a + b)
    op.def_backward(lambda grad: gradients, traced=traced)
    gradient = run(jax.grad(lambda a, b: op(a, b).sum(), (0, 1)))
    assert_fails(gradient, X, X, match=f"backward pass: {message}", raises=(TypeError, ValueError))


def test_none_stands_for_a_gradient_not_needed(custom_op, run):
    op = custom_op(lambda x, rest: x + rest["a"][0])
    op.def_backward(lambda grad: (grad, None))
    assert_close(run(jax.grad(lambda x: op(x, {"a": (X, X)}).sum()))(X), np.ones(3))
    assert_fails(
        run(jax.grad(lambda a: op(X, {"a": (a, X)}).sum())),
        X,
        match=r"`rest\['a'\]\[0\]` is None",
        raises=TypeError,
    )


class Boom(Exception):
    pass


def explode(x):
    if x.sum() < 0:
        raise Boom("negative")
    return x


@pytest.mark.parametrize(
    "transform", [lambda f: f, jax.vmap, lambda f: jax.grad(lambda x: f(x).sum())]
)
def test_an_exception_is_itself_outside_jit(transform, custom_op):
    op = custom_op(explode)
    op.def_backward(lambda grad: grad)
    with pytest.raises(Boom, match="Raised in custom op 'explode', forward pass") as caught:
        transform(op)(-jnp.ones(2))
    assert "explode" in [entry.name for entry in caught.traceback]


def test_an_exception_under_jit_has_its_traceback_and_the_next_call_works(custom_op):
    op = custom_op(explode)
    op.def_backward(explode)
    step = jax.jit(lambda x, sign: jax.value_and_grad(lambda x: sign * op(x))(x))
    for args, kind in (((-1.0, 1.0), "forward"), ((1.0, -1.0), "backward")):
        assert_fails(
            step,
            *args,
            match=f"(?s)'explode', {kind} pass.*in explode.*Boom: negative",
            raises=Boom,
        )
        assert step(2.0, 3.0) == (6, 3)


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((normal(2, 3), normal(4)), {}, r"`x` has shape \(4,\).*n is 3 in `a`"),
        ((X, X), {}, "at least 2 dimensions"),
        ((normal(2, 3, 3), normal(4, 3)), {}, r"do not broadcast: `a` \(2,\), `x` \(4,\)"),
        ((normal(2, 3),), {}, "missing a required argument: 'x'"),
        ((normal(2, 3), X), {"scal": 1}, "unexpected keyword argument 'scal'"),
        ((normal(2, 3), X), {"scale": jnp.ones(())}, "`scale` holds a JAX array.*positional"),
    ],
)
def test_a_wrong_call_fails_while_tracing(args, kwargs, message):
    @jaxops.custom_op(signature="(m,n),(n)->(m)")
    def matvec(a, x, *, scale=1):
        return a @ x

    with pytest.raises((TypeError, ValueError), match=f"custom op 'matvec': .*{message}"):
        jax.eval_shape(lambda: matvec(*args, **kwargs))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"signature": "(n)->"}, "not valid"),
        ({"signature": "(n)->(k)"}, "no input has the result's dimension 'k'"),
        ({"signature": "(4)->()"}, "must have those sizes"),
        ({"signature": "(n),(n)->()"}, "lists 2 inputs"),
        ({"signature": "(n)->()", "out_dtype": (int, int)}, "2 dtypes and the signature 1"),
        ({"signature": "(n)->(2)", "infer": lambda x: x}, "from `infer` has shape"),
        ({"out_dtype": "floaty"}, "not a numeric dtype"),
        ({"infer": lambda x: x.shape}, "Return jax.ShapeDtypeStruct"),
        ({"infer": lambda x: None}, "Return jax.ShapeDtypeStruct"),
        ({"infer": lambda x: x, "out_dtype": int}, "Remove `out_dtype`"),
        ({"host_dtype": int}, "not a real floating type"),
        ({"host_dtype": float, "zero_copy": True}, "Choose one"),
        ({"zero_copy": True}, "Add a keyword-only parameter `out`"),
        ({"linear": ("y",)}, "linear names 'y'.*Choose from: x"),
        ({"executor": map}, "not a concurrent.futures.Executor"),
        ({"nan_on": "ValueError"}, "subclass of Exception"),
        ({"max_saved": -1}, "at least 0"),
        ({"transport": "fast"}, "'auto' or 'pure_callback'"),
    ],
)
def test_a_wrong_option(options, message):
    with pytest.raises((TypeError, ValueError), match=f"custom op '<lambda>': .*{message}"):
        jaxops.custom_op(lambda x: x, **options)(X)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda grad, outputs: 0, "names `outputs`.*Did you mean `output`"),
        (lambda grad, scal=1: 0, "Did you mean `scale`"),
        (lambda grad, y: 0, "choose from: ctx, input_shapes, needs_grad, output, scale, x"),
        (lambda grad, ctx: 0, "names `ctx`, but forward does not"),
        (lambda ctx, grad: 0, "first parameter must be the result's cotangent"),
        (lambda: 0, "first parameter"),
    ],
)
def test_a_wrong_rule_fails_where_it_is_defined(rule, message):
    with pytest.raises(TypeError, match=message):
        jaxops.custom_op(lambda x, *, scale=1: x).def_backward(rule)


def test_export_is_refused(custom_op):
    with pytest.raises(ValueError, match="'sin' cannot be exported"):
        jax.export.export(jax.jit(custom_op(np.sin)))(X)


@pytest.mark.parametrize("side_by_side", [False, True])
@pytest.mark.parametrize("failing", ["forward", "backward", "forward again"])
def test_stop_iteration_does_not_end_a_batch_in_silence(failing, side_by_side, custom_op, run):
    calls = itertools.count()

    def forward(x, *, ctx):
        is_failing = failing == "forward" or (failing == "forward again" and next(calls) >= 3)
        return next(iter([] if is_failing else [x]))

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        op = custom_op(forward, max_saved=0, thread_safe=side_by_side, executor=pool)
        op.def_backward(lambda grad, ctx: next(iter([] if failing == "backward" else [grad])))
        with pytest.raises(Exception) as caught:
            jax.block_until_ready(run(jax.vmap(jax.value_and_grad(op)))(jnp.ones(3)))
    assert "StopIteration" in repr(caught.value)


def test_needs_grad_cannot_decide_a_result():
    with pytest.raises(TypeError, match="only what it saves on `ctx`"):
        jaxops.custom_op(lambda x, *, needs_grad: x)
