"""Operator classes under JAX's transformations, which MXNet has no record of."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from mxnet_compat import classes  # noqa: F401  (registers them)
from mxnet_compat.declare import ONE_STATE, declare, gradient, output
from support import assert_close, assert_fails, assert_same_function, normal, value_and_grads

import jaxops.mxnet as mx
from jaxops.mxnet import autograd, nd

X = normal(4, 3)
swish = functools.partial(nd.Custom, op_type="swish", is_train=True)


@pytest.mark.parametrize(
    "transform",
    [
        jax.vmap,
        jax.checkpoint,
        lambda f: lambda x: f(f(x) + 1),
        lambda f: lambda x: jax.lax.map(f, x),
    ],
    ids=["vmap", "checkpoint", "twice", "scan"],
)
def test_each_call_keeps_its_own_state(transform, run):
    assert_same_function(transform(swish), transform(jax.nn.silu), X, wrap=run)


def test_each_device_of_a_shard_map_keeps_its_own_state(make_mesh):
    make_mesh("Auto")
    sharded = jax.shard_map(swish, in_specs=jax.P("i"), out_specs=jax.P("i"))
    assert_same_function(sharded, jax.nn.silu, X)


def test_a_jacobian_survives_a_backward_that_spoils_its_state(run):
    assert_close(run(jax.jacrev(swish))(X), jax.jacrev(jax.nn.silu)(X))


def test_a_pullback_can_be_used_again():
    pullback, expected = (jax.vjp(f, X)[1] for f in (swish, jax.nn.silu))
    for seed in range(3):
        assert_close(pullback(normal(4, 3, seed=seed)), expected(normal(4, 3, seed=seed)))


def test_backward_reuses_the_instance_of_forward(run):
    instances = []
    op = declare(lambda c: instances.append(c.self), lambda c: instances.append(c.self))
    jax.block_until_ready(run(lambda x: value_and_grads(op, x))(X))
    first, second = instances
    assert first is second


def test_changes_to_inputs_stay_inside_the_pass(run):
    def forward(c):
        c.in_data[0] *= c.in_data[0]
        c.out_data[0][:] = c.in_data[0]

    def backward(c):
        c.in_data[0] *= 2 * c.out_grad[0]
        c.in_grad[0][:] = c.in_data[0]

    x = X.copy()
    assert_close(run(jax.jacrev(declare(forward, backward)))(x), jax.jacrev(jnp.square)(X))
    np.testing.assert_array_equal(x, X)


@pytest.mark.parametrize("scale", [0.0, -3.0])
def test_a_loss_head_ignores_its_cotangent(scale, run):
    labels = np.int32([2, 0, 1, 1])
    head = functools.partial(nd.Custom, op_type="softmax_head", is_train=True)
    grad = run(jax.grad(lambda x: scale * head(x, labels).sum()))(X)
    assert_close(grad, jax.nn.softmax(X) - np.eye(3, dtype=np.float32)[labels])


def test_each_backward_has_the_flag_of_its_own_call(run):
    op = declare(output(lambda x: x), gradient(lambda c: 10 if autograd.is_training() else 1))
    grads = run(jax.grad(lambda a, b: op(a, is_train=True) + op(b, is_train=False), (0, 1)))
    assert grads(1.0, 2.0) == (10, 1)
    assert not autograd.is_training()


def test_auxiliary_states_thread_through_scan_and_get_no_gradient(run):
    def step(aux, x):
        y, aux = nd.Custom(x, op_type="centre", is_train=True, aux=aux, momentum=0.5)
        return aux, y

    batches, start = normal(2, 4, 3), [normal(3), np.float32([0])]
    loop = functools.partial(jax.lax.scan, step)
    ((mean, count), _), (aux_grads, _) = run(lambda *a: value_and_grads(loop, *a))(start, batches)
    assert_close(mean, start[0] / 4 + batches[0].mean(0) / 4 + batches[1].mean(0) / 2)
    assert count.tolist() == [2]
    assert_close(aux_grads, [np.zeros(3), np.zeros(1)], tol=0)


def test_a_new_state_passes_no_gradient_to_the_input(run):
    def accumulate(c):
        c.aux[0] += c.in_data[0]

    op = declare(accumulate, gradient(lambda c: 1), need_top_grad=False, **ONE_STATE)
    total, (grad,) = run(lambda x: value_and_grads(lambda x: op(x, aux=[X])[1], x))(X)
    assert_close((total, grad), ([2 * X], 0 * X))


def test_a_change_to_a_state_in_backward_is_an_error(run):
    def backward(c):
        c.aux[0][1, 2] = 7

    op = declare(None, backward, **ONE_STATE)
    grad = run(jax.grad(lambda x: op(x, aux=[X])[0].sum()))
    assert_fails(grad, X, match="backward changed the auxiliary state `total`", raises=RuntimeError)


def test_an_untouched_state_may_hold_nan():
    op = declare(None, gradient(lambda c: 3), **ONE_STATE)
    assert jax.grad(lambda x: op(x, aux=[np.float32("nan")])[0])(1.0) == 3


@pytest.mark.parametrize(
    ("read", "options", "match"),
    [
        ("out_grad", {"need_top_grad": False}, r"out_grad\[0\].*need_top_grad=True"),
        ("in_data", {"declare_backward_dependency": lambda _, g, x, y: g + y}, r"in_data\[0\]"),
        ("out_data", {"declare_backward_dependency": lambda _, g, x, y: g + x}, r"out_data\[0\]"),
    ],
)
def test_an_undeclared_array_is_empty_and_cannot_be_read(read, options, match):
    def backward(c):
        (placeholder,) = getattr(c, read)
        assert (placeholder.size, len(placeholder), placeholder.dtype) == (0, 0, np.float32)
        placeholder.sum()

    with pytest.raises(ValueError, match=match):
        value_and_grads(declare(None, backward, **options), X)


@pytest.mark.parametrize(
    ("req", "expected"), [("write", 2), ("inplace", 2), ("add", 3), ("null", 1)]
)
@pytest.mark.parametrize("src", [2, np.float64([2, 2]), nd.full((3, 1), 2, dtype="int32")])
def test_assign_broadcasts_and_casts(req, expected, src):
    dst = nd.ones((3, 2))
    mx.operator.CustomOp().assign(dst, req, src)
    np.testing.assert_array_equal(dst.asnumpy(), np.full((3, 2), expected, np.float32), strict=True)


def test_unwritten_buffers_are_zero():
    mx.operator.register("blank")(mx.operator.CustomOpProp)
    blank = functools.partial(nd.Custom, op_type="blank", is_train=True)
    assert_close(blank(X), 0 * X, tol=0)
    assert_close(value_and_grads(declare(backward=lambda c: None), X), (0 * X, 0 * X), tol=0)
    with pytest.raises(NotImplementedError, match="CustomOp has no backward method"):
        value_and_grads(blank, X)


def test_an_unknown_type_shows_as_none_and_may_be_returned():
    seen = []

    def create_operator(self, ctx, shapes, dtypes):
        seen.append(dtypes)
        return mx.operator.CustomOp()

    def infer_type(self, types):
        seen.append(types)
        return types, [None]

    op = declare(infer_type=infer_type, create_operator=create_operator)
    assert op(np.complex64([1j])).dtype == np.complex64
    assert op(jnp.ones(1, jnp.bfloat16)).dtype == jnp.bfloat16
    assert seen == [[None], [-1], [jnp.dtype("bfloat16").type], [12]]


def test_a_class_that_asks_for_64_bits_gets_them_with_x64_off():
    op = declare(
        output(lambda x: (x + 1e-12 - x) * 1e12),
        infer_type=lambda *_: ([np.float64], [np.float64]),
    )
    np.testing.assert_array_equal(op(np.zeros(2)), np.ones(2, np.float32), strict=True)


def test_a_second_registration_replaces_the_first():
    op = declare(output(lambda x: x + 1))
    assert op(1.0) == 2
    declare(output(lambda x: x + 2))
    assert op(1.0) == 3


def test_inference_runs_once_for_each_kind_of_call():
    shapes = []
    op = declare(infer_shape=lambda _, s: shapes.append(s) or (s, s))
    for x, scale in [(X, 1), (X + 1, 1), (X[0], 1), (X, 1.0), (jnp.asarray(X), "1")]:
        op(x, scale=scale)
    assert shapes == [[[4, 3]], [[3]], [[4, 3]]]


def test_an_operator_may_have_no_inputs(run):
    def forward(c):
        c.out_data[0][:] = nd.arange(3)

    op = declare(
        forward,
        list_arguments=lambda _: [],
        infer_shape=lambda *_: ([], [(3,)]),
        infer_type=lambda *_: ([], [np.float32]),
    )
    assert run(op)().tolist() == [0, 1, 2]


def test_a_class_may_call_another_which_takes_its_flag_and_seed(run):
    op = declare(output(lambda x: nd.Custom(x, op_type="dropout") * 3))
    ones, key = np.ones(50, np.float32), jax.random.key(0)
    assert set(run(lambda x: op(x, key=key))(ones).tolist()) == {0, 6}
    assert set(run(lambda x: op(x, is_train=False))(ones).tolist()) == {3}


def test_ndarrays_give_ndarrays():
    y = swish(nd.array(X, dtype="float64"))
    assert y.dtype is np.float64
    assert_close(y.asnumpy(), jax.nn.silu(X))


def test_mixed_operands_work_where_mxnet_refuses_them():
    x = nd.array(X)
    assert (x + x.astype("float64")).dtype is np.float64
    assert_close([(x * X).asnumpy(), (X - x).asnumpy(), np.exp(x)], [X * X, 0 * X, np.exp(X)])
    assert float(x.sum()) == X.sum()
