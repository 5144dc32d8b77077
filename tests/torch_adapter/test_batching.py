"""`vmap` is one batched call where PyTorch can make it, and a loop elsewhere."""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from support import assert_close, assert_same_function, normal, value_and_grads
from torch_adapter.helpers import KEY, F, Wrapped, assert_matches_torch, jaxops_torch, nn, torch


@pytest.mark.parametrize("options", [{}, {"vectorized": True}, {"max_saved": 0}], ids=str)
def test_vmap_and_jacobians(from_torch, options):
    op = from_torch(lambda x, w: (x * w).sin().cumsum(-1), **options)

    def reference(x, w):
        return jnp.sin(x * w).cumsum()

    x, w = normal(2, 3), normal(3)
    assert_same_function(jax.vmap(op, (0, None)), jax.vmap(reference, (0, None)), x, w)
    for jacobian in (jax.jacrev, jax.jacfwd):
        assert_close(jax.jit(jacobian(op, 1))(x[0], w), jacobian(reference, 1)(x[0], w))


def test_shard_map(from_module, make_mesh):
    apply, params, _ = from_module(nn.Linear(3, 2))
    x = normal(8, 3)
    expected = value_and_grads(apply, params, x)
    make_mesh("Auto")
    mapped = jax.shard_map(apply, in_specs=(P(), P("i")), out_specs=P("i"))
    actual = jax.jit(lambda *args: value_and_grads(mapped, *args))(jax.device_get(params), x)
    assert_close(actual, expected)


def counted(module):
    """`apply`, its parameters and state, and a list that gains an entry at each call."""
    calls = []
    module.register_forward_pre_hook(lambda *_: calls.append(1))
    return *jaxops_torch.from_torch_module(module), calls


def looped(fn):
    """`vmap` over all but the first argument, as a Python loop."""

    def loop(first, *rest):
        results = [fn(first, *row) for row in zip(*rest, strict=True)]
        return jax.tree.map(lambda *leaves: jnp.stack(leaves), *results)

    return loop


def mapped(fn):
    return lambda first, *rest: jax.vmap(functools.partial(fn, first))(*rest)


def hooked():
    module = nn.Linear(4, 2)
    module.register_full_backward_hook(lambda _, grads, __: (-grads[0],))
    return module


def checkpointed():
    checkpoint = functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=False)
    net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))
    return Wrapped(lambda m, x: checkpoint(m.net, x), net=net)


def scaled(by):
    return lambda: Wrapped(lambda m, x: m.net(x) * by(x), net=nn.Linear(4, 2))


BATCHED = {
    "dense": lambda: nn.Sequential(nn.Linear(4, 3), nn.ReLU(inplace=True), nn.Linear(3, 2)),
    "batch norm": lambda: nn.Sequential(nn.Conv1d(3, 2, 2), nn.BatchNorm1d(2)),
    "attention": lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True),
}
LOOPED = {
    "dropout": lambda: nn.Sequential(nn.Linear(4, 4), nn.Dropout()),
    "numpy's generator": scaled(lambda x: np.random.rand()),
    "python's generator": scaled(lambda x: random.random()),
    "item": scaled(lambda x: x.max().item()),
    "backward hook": hooked,
    "checkpoint": checkpointed,
}


@pytest.mark.parametrize("way", ["gradient of vmap", "vmap of gradient"])
@pytest.mark.parametrize("name", BATCHED | LOOPED)
@pytest.mark.sweep
def test_vmap_gives_what_a_loop_gives(name, way):
    apply, params, _, calls = counted((BATCHED | LOOPED)[name]())
    x, keys = normal(3, 2, 3, 4), jax.random.split(KEY, 3)

    def run(vmap):
        states = vmap(lambda p, x, key: apply(p, x, is_train=True, key=key)[1])(params, x, keys)
        if way == "gradient of vmap":
            each = vmap(lambda p, x, key: apply(p, x, is_train=True, key=key)[0])
            return states, value_and_grads(lambda p, x: each(p, x, keys), params, x)

        def each(p, x, key):
            return value_and_grads(lambda p, x: apply(p, x, is_train=True, key=key)[0], p, x)

        return states, vmap(each)(params, x, keys)

    expected = run(looped)
    assert_close(jax.jit(lambda: run(mapped))(), expected)
    calls.clear()
    assert_close(run(mapped), expected)
    assert len(calls) == 2 if name in BATCHED else len(calls) >= 4


def test_a_shared_parameters_gradient_is_not_made_for_each_element():
    shapes = []

    def fn(w, x):
        if w.requires_grad:
            w.register_hook(lambda grad: shapes.append(grad.shape))
        return (x @ w).tanh()

    op = jax.vmap(jax.vmap(jax.jit(jaxops_torch.from_torch(fn)), (None, 1)), (None, 0))
    w, x = normal(3, 2), normal(4, 3, 5)
    assert_same_function(op, lambda w, x: jnp.tanh(x.mT @ w), w, x)
    assert shapes == [(3, 2)]


@pytest.mark.parametrize("make", [BATCHED["dense"], checkpointed], ids=["batched", "looped"])
def test_an_ensemble_on_a_batch(make, from_module):
    module = make()
    apply, params, _ = from_module(module)
    stack, x = jax.tree.map(lambda p: jnp.stack([p, -2 * p]), params), normal(3, 4)

    def theirs(stack, x):
        members = [{name: p[i] for name, p in stack.items()} for i in range(2)]
        plain = Wrapped(lambda m, x: m.net(x), net=module.net) if hasattr(module, "net") else module
        return torch.stack([torch.func.functional_call(plain, p, x) for p in members])

    assert_matches_torch(jax.vmap(jax.vmap(apply, (None, 0)), (0, None)), theirs, stack, x)


@pytest.mark.parametrize("jacobian", [jax.jacrev, jax.jacfwd])
def test_jacobians_of_a_batch_and_a_batch_of_jacobians(jacobian):
    apply, params, _ = jaxops_torch.from_torch_module(nn.Sequential(nn.Linear(3, 2), nn.Tanh()))

    def both(fn):
        arguments = params, normal(4, 3)
        return jacobian(mapped(fn), (0, 1))(*arguments), mapped(jacobian(fn, (0, 1)))(*arguments)

    assert_close(
        jax.jit(lambda: both(apply))(),
        jax.jit(lambda: both(lambda p, x: jnp.tanh(p["0.weight"] @ x + p["0.bias"])))(),
    )


def test_sparse_gradients_for_each_example():
    apply, params, _ = jaxops_torch.from_torch_module(nn.Embedding(5, 2, sparse=True))
    indices = np.array([[4, 1, 4], [0, 1, 2]], np.int32)

    def each(fn):
        return mapped(lambda p, i: value_and_grads(lambda p: fn(p, i), p))(params, indices)

    assert_close(each(apply), each(lambda p, i: p["weight"][i]))


def test_a_shared_key_gives_each_element_the_same_numbers():
    op, x = jaxops_torch.from_torch(F.dropout), normal(3, 20)
    assert_close(jax.vmap(lambda x: op(x, key=KEY))(x), np.stack([op(row, key=KEY) for row in x]))


@pytest.mark.parametrize("size", [0, 1])
def test_tiny_batches(size):
    op = jax.vmap(jaxops_torch.from_torch(torch.matmul), (0, None))
    assert_same_function(op, jnp.matmul, normal(size, 3), normal(3, 2))


def test_an_elements_own_error_arrives_as_itself():
    op = jax.vmap(jaxops_torch.from_torch(torch.linalg.cholesky))
    with pytest.raises(torch.linalg.LinAlgError):
        op(np.float32([[[1]], [[-1]]]))
    assert_close(op(np.float32([[[1]], [[4]]])), np.float32([[[1]], [[2]]]))


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_batch_on_a_mesh(make_mesh, kind):
    apply, params, _ = jaxops_torch.from_torch_module(nn.Linear(3, 2))
    params, x = jax.device_get(params), normal(8, 3)

    def loss(params, x):
        y = mapped(apply)(params, x)
        return jnp.sin(y).sum(), y

    step = jax.jit(jax.grad(loss, has_aux=True))
    expected = jax.device_get(step(params, x))
    make_mesh(kind)
    actual = step(params, jax.device_put(x, P("i")))
    assert kind == "Auto" or actual[1].sharding.spec[0] == "i"
    assert_close(actual, expected)


def test_vmap_and_a_penalty_inside_shard_map(make_mesh):
    op = jaxops_torch.from_torch(lambda w, x: (w @ x).sin())

    def penalty(fn):
        return lambda w, x: mapped(jax.grad(fn, 1))(w, x)

    w, x = normal(3), normal(8, 3)
    expected = jax.device_get(value_and_grads(penalty(lambda w, x: jnp.sin(w @ x)), w, x))
    make_mesh("Auto")
    sharded = jax.shard_map(penalty(op), in_specs=(P(), P("i")), out_specs=P("i"))
    assert_close(jax.jit(lambda w, x: value_and_grads(sharded, w, x))(w, x), expected)


@pytest.mark.parametrize(("length", "is_fused"), [(8, False), (300, True)])
def test_short_attention_is_batched_and_long_attention_stays_fused(length, is_fused):
    seen = []

    def fn(x):
        seen.append(torch.backends.cuda.flash_sdp_enabled())
        return F.scaled_dot_product_attention(x, x, x)

    op, x = jax.vmap(jaxops_torch.from_torch(fn)), normal(2, 1, 1, length, 4)
    assert_same_function(op, lambda x: jax.nn.softmax(x @ x.mT / 2) @ x, x)
    assert seen == [is_fused]
    assert torch.backends.cuda.flash_sdp_enabled()


@pytest.mark.parametrize(("length", "is_fused"), [(8, False), (64, True)])
def test_attention_without_a_gradient_stays_fused_unless_it_is_tiny(length, is_fused):
    module, seen = BATCHED["attention"]().eval(), []
    module.register_forward_pre_hook(
        lambda *_: seen.append(torch.backends.cuda.flash_sdp_enabled())
    )
    apply, params, _ = jaxops_torch.from_torch_module(module)
    x, mask = normal(3, length, 4), normal(3, length) > 0.5

    def fn(params, x, mask):
        return apply(params, x, src_key_padding_mask=mask)

    expected = looped(fn)(params, x, mask)
    seen.clear()
    assert_close(mapped(fn)(params, x, mask), expected)
    assert seen == [is_fused]


@pytest.mark.parametrize("shape", [(6,), (2, 6), (2, 2, 6)], ids=str)
def test_per_example_gradients_of_a_linear_layer_need_no_transposing(shape, monkeypatch):
    module = nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 3, bias=False))
    apply, params, _ = jaxops_torch.from_torch_module(module)
    x, results, to_array = normal(4, *shape), [], jaxops_torch._passes.to_array
    monkeypatch.setattr(
        jaxops_torch._passes, "to_array", lambda t: results.append(t) or to_array(t)
    )

    def reference(p, x):
        bias = jnp.broadcast_to(p["0.bias"], (*shape[:-1], 5))
        return jnp.tanh(x @ p["0.weight"].T + bias) @ p["2.weight"].T

    def each(fn):
        return mapped(functools.partial(value_and_grads, fn))(params, x)

    assert_close(each(apply), each(reference))
    assert [t.is_contiguous() for t in results if t.shape in [(4, 5, 6), (4, 3, 5)]] == [True] * 2
