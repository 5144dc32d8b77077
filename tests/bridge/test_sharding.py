import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from support import assert_close, devices, normal, value_and_grads

W, X = normal(3, 2), normal(8, 2)


def reference(w, x):
    return jnp.tanh(x @ w.T)


EXPECTED = value_and_grads(reference, W, X)


def gradients(fn, w, x):
    cotangent = normal(8, 3, seed=7)
    loss = jax.grad(lambda w, x: ((y := fn(w, x)) * cotangent).sum() + 0 * y.sum(), (0, 1))
    return fn(w, x), loss(w, x)


@pytest.fixture(params=["ctx", "traced"])
def layer(request, custom_op):
    @custom_op(signature="(m,n),(n)->(m)", vectorized=True)
    def layer(w, x, *, ctx):
        layer.seen.add(x.shape)
        ctx.y = np.tanh(np.einsum("...mn,...n->...m", w, x))
        return ctx.y

    def rule(np, grad, w, x, y):
        inner = grad * (1 - y * y)
        return inner[..., None] * x[..., None, :], np.einsum("...mn,...m->...n", w, inner)

    if request.param == "ctx":
        layer.def_backward(lambda grad, w, x, ctx: rule(np, grad, w, x, ctx.y))
    else:
        layer.def_backward(lambda grad, w, x, output: rule(jnp, grad, w, x, output), traced=True)
    layer.seen = set()
    return layer


@pytest.mark.parametrize("check_vma", [True, False])
def test_inside_shard_map(check_vma, layer, make_mesh):
    make_mesh("Auto")
    fn = jax.shard_map(layer, in_specs=(P(), P("i")), out_specs=P("i"), check_vma=check_vma)
    assert_close(jax.jit(lambda w, x: gradients(fn, w, x))(W, X), EXPECTED)
    assert layer.seen == {(2, 2)}


def test_inside_shard_map_without_jit(layer, make_mesh):
    make_mesh("Auto")
    fn = jax.shard_map(layer, in_specs=(P(), P("i")), out_specs=P("i"))
    assert_close(gradients(fn, W, X), EXPECTED)


def test_grad_inside_shard_map(layer, make_mesh):
    make_mesh("Explicit")

    @jax.jit
    @jax.shard_map(in_specs=(P(), P("i"), P("i")), out_specs=(P(), P("i")))
    def pull(w, x, cotangent):
        return jax.vjp(jax.vmap(layer, (None, 0)), w, x)[1](cotangent)

    assert_close(pull(W, *jax.device_put((X, normal(8, 3, seed=7)), P("i"))), EXPECTED[1])


def test_shard_map_over_some_axes(layer, make_mesh):
    make_mesh("Auto", (2, 2), ("i", "j"))
    fn = jax.shard_map(layer, in_specs=(P(), P("i")), out_specs=P("i"), axis_names={"i"})
    assert_close(jax.jit(lambda w, x: gradients(fn, w, x))(W, X), EXPECTED)
    assert layer.seen == {(4, 2)}


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.sweep
def test_on_an_explicit_mesh_each_device_runs_its_rows(mapped, layer, make_mesh, run):
    make_mesh("Explicit")
    fn, x = jax.vmap(layer, (None, 0)) if mapped else layer, jax.device_put(X, P("i"))
    y, (gw, gx) = run(lambda w, x: gradients(fn, w, x))(W, x)
    assert_close((y, (gw, gx)), EXPECTED)
    assert layer.seen == {(2, 2)}
    assert [jax.typeof(a).sharding.spec[0] for a in (y, gw, gx)] == ["i", None, "i"]
    assert (
        "all-gather"
        not in jax.jit(lambda w, x: gradients(fn, w, x)).lower(W, x).compile().as_text()
    )


def test_sharded_core_dimensions_are_gathered(layer, make_mesh, run):
    make_mesh("Explicit", (2, 2), ("i", "j"))
    w, x = jax.device_put(W, P(None, "i")), jax.device_put(X, P("i", "j"))
    y, (gw, gx) = run(lambda w, x: gradients(layer, w, x))(w, x)
    assert_close((y, (gw, gx)), EXPECTED)
    assert layer.seen == {(4, 2)}
    assert (jax.typeof(gw), jax.typeof(gx)) == (jax.typeof(w), jax.typeof(x))


def test_without_a_signature_the_op_sees_the_whole_array(custom_op, make_mesh, run):
    make_mesh("Explicit")
    x = jax.device_put(X, P("i"))
    y = run(custom_op(lambda x: np.cumsum(x, 0)))(x)
    assert_close(y, np.cumsum(X, 0))
    assert jax.typeof(y) == jax.typeof(x)


def test_an_explicit_mesh_that_is_not_set(layer, run):
    mesh = jax.make_mesh((4,), ("i",), (jax.sharding.AxisType.Explicit,), devices=devices(4))
    x = jax.device_put(X, jax.NamedSharding(mesh, P("i")))
    assert_close(run(layer)(W, x), EXPECTED[0])
    assert layer.seen == {(2, 2)}


def test_forward_mode_and_per_example_gradients_on_an_explicit_mesh(custom_op, make_mesh):
    op = custom_op(np.sin)
    op.def_backward(lambda grad, x: grad * np.cos(x))
    op.def_tangent(lambda tangents, x: tangents[0] * np.cos(x))
    make_mesh("Explicit")
    x = jax.device_put(normal(8), P("i"))
    for derivative in (jax.grad, jax.jacfwd):
        assert_close(jax.jit(jax.vmap(derivative(op)))(x), np.cos(normal(8)))


def test_on_an_automatic_mesh(layer, make_mesh, run):
    make_mesh("Auto")
    assert_close(run(lambda w, x: gradients(layer, w, x))(W, jax.device_put(X, P("i"))), EXPECTED)
    assert layer.seen == {(8, 2)}


def test_on_an_automatic_mesh_forward_runs_once(custom_op, make_mesh):
    calls = []
    make_mesh("Auto")
    op = jax.jit(custom_op(lambda x: calls.append(1) or x))
    assert_close(op(jax.device_put(X, P("i"))), X)
    assert len(calls) == 1
