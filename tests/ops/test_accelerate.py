"""`accelerate`: what it reaches, what it leaves alone, and real models."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from support import assert_close, compilations, normal, value_and_grads

import jaxops

pytestmark = pytest.mark.usefixtures("default_promotion")

X, W = normal(4, 12, 12, 8), normal(3, 3, 1, 8) / 3


def layer(x, w):
    y = lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"), 8)
    y = lax.reduce_window(y, -np.inf, lax.max, (1, 2, 2, 1), (1, 1, 1, 1), "SAME")
    return jax.nn.relu(lax.reduce_window(y, 0.0, lax.add, (1, 2, 1, 1), (1, 1, 1, 1), "SAME") / 2)


def with_custom_jvp(x, w):
    fn = jax.custom_jvp(layer)
    fn.defjvp(lambda primals, tangents: (layer(*primals), 2 * jax.jvp(layer, primals, tangents)[1]))
    return fn(x, w)


def with_custom_vjp(x, w):
    fn = jax.custom_vjp(layer)
    fn.defvjp(lambda *args: (layer(*args), args), lambda args, g: jax.vjp(layer, *args)[1](3 * g))
    return fn(x, w)


PROGRAMS = {
    "jit": jax.jit(layer),
    "scan": lambda x, w: lax.scan(lambda x, _: (layer(x, w), None), x, length=2)[0],
    "while": lambda x, w: (
        x
        * lax.while_loop(
            lambda y: y.max() < 9,
            lambda y: layer(y, abs(lax.stop_gradient(w))) + 1,
            lax.stop_gradient(x),
        )
    ),
    "cond": lambda x, w: lax.cond(x[0, 0, 0, 0] > 9, lambda x, w: x, layer, x, w),
    "checkpoint": jax.checkpoint(layer),
    "vmap": lambda x, w: jax.vmap(layer, (None, 0))(x, jnp.stack([w, 2 * w])),
    "custom_jvp": with_custom_jvp,
    "custom_vjp": with_custom_vjp,
    "grad": jax.grad(lambda x, w: jnp.sum(layer(x, w) ** 2), 1),
}


def left_to_xla(fn, *args):
    text = jax.jit(fn).trace(*args).lower(lowering_platforms=("cpu",)).as_text()
    return [
        word
        for word in ("convolution(", "reduce_window", "select_and_scatter")
        if f"stablehlo.{word}" in text
    ]


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.sweep
def test_it_reaches_inside(name):
    def both(fn):
        return fn if name == "grad" else functools.partial(value_and_grads, fn)

    ours, theirs = both(jaxops.accelerate(PROGRAMS[name])), both(PROGRAMS[name])
    assert_close(jax.jit(ours)(X, W), jax.jit(theirs)(X, W), 1e-4)
    assert left_to_xla(theirs, X, W)
    assert left_to_xla(ours, X, W) == []


@pytest.mark.parametrize("kind", ["Explicit", "Auto", "shard_map"])
def test_on_a_mesh(kind, make_mesh):
    def step(fn):
        return jax.jit(jax.grad(lambda x, w: jnp.sin(fn(x, w)).sum(), (0, 1)))

    expected, fn = step(layer)(X, W), layer
    make_mesh("Auto" if kind == "Auto" else "Explicit")
    if kind == "shard_map":
        fn = jax.shard_map(layer, in_specs=(P("i"), P()), out_specs=P("i"))
    ours, args = step(jaxops.accelerate(fn)), jax.device_put((X, W), (P("i"), P()))
    assert_close(ours(*args), expected, 1e-4)
    assert (left_to_xla(ours, *args) == []) == (kind == "shard_map")


def test_any_pytrees_and_nothing_global():
    def fn(data, *, name, times):
        return {
            "y": [layer(*data["arrays"]) for _ in range(times)],
            "name": name,
            "f": data["f"],
            "n": 3,
        }

    result = jaxops.accelerate(fn)({"arrays": (X, W), "f": print}, name="a", times=2)
    assert (result["name"], result["f"], result["n"]) == ("a", print, 3)
    assert_close(result["y"], [layer(X, W)] * 2)
    assert left_to_xla(layer, X, W)


def test_a_constant_comes_back_as_an_array_and_no_tracer_leaks():
    def fn(x):
        return jnp.asarray(1.0), jnp.asarray(np.ones(3)), jnp.array([1, 2]), jnp.sin(x)

    with jax.checking_leaks():
        results = jaxops.accelerate(fn)(X)
    assert all(isinstance(result, jax.Array) for result in results)
    assert_close(results, fn(X))


def test_a_weak_type_stays_weak():
    def fn(x, w):
        return lax.conv(jnp.full((1, 2, 5), x), jnp.full((2, 2, 3), w), (1,), "VALID")

    assert jax.typeof(jaxops.accelerate(fn)(1.0, 2.0)) == jax.typeof(fn(1.0, 2.0))


def test_a_checkpoints_policy_still_saves_convolutions():
    def saved(fn):
        return sorted(x.shape for x in jax.tree.leaves(jax.vjp(fn, X, W)[1]))

    fn = jax.checkpoint(layer, policy=jax.checkpoint_policies.dots_saveable)
    assert saved(jaxops.accelerate(fn)) == saved(fn) != saved(jax.checkpoint(layer))
    assert_close(value_and_grads(jaxops.accelerate(fn), X, W), value_and_grads(fn, X, W), 1e-4)


def test_outside_jit_nothing_compiles_twice():
    gradient = jax.grad(jaxops.accelerate(lambda x, w: (layer(x, w) + PROGRAMS["jit"](x, w)).sum()))
    gradient(X, W)
    with compilations() as events:
        gradient(X, W)
    assert not events


@pytest.mark.heavy
def test_equinox_with_batch_norm_and_dropout():
    keys = jax.random.split(jax.random.key(0), 6)
    model, state = eqx.nn.make_with_state(eqx.nn.Sequential)(
        [
            eqx.nn.Conv2d(8, 8, 3, padding=1, groups=8, key=keys[0]),
            eqx.nn.BatchNorm(8, "batch", mode="batch"),
            eqx.nn.Lambda(jax.nn.relu),
            eqx.nn.MaxPool2d(2, 2),
            eqx.nn.Dropout(0.3),
            eqx.nn.ConvTranspose2d(8, 4, 2, 2, key=keys[1]),
            eqx.nn.AvgPool2d(3, 2),
        ]
    )

    def loss(model, state, x):
        each = lambda x, key: model(x, state, key=key)  # noqa: E731
        y, state = jax.vmap(each, out_axes=(0, None), axis_name="batch")(x, keys[2:])
        return jnp.mean(y**2), state

    def step(fn):
        return eqx.filter_jit(eqx.filter_grad(fn, has_aux=True))(
            model, state, X.transpose(0, 3, 1, 2)
        )

    assert_close(step(jaxops.accelerate(loss)), step(loss))


@pytest.mark.heavy
def test_flax_linen_with_batch_norm_and_dropout():
    nn = pytest.importorskip("flax.linen")

    class Net(nn.Module):
        convolve: object = None

        @nn.compact
        def __call__(self, x):
            x = nn.Conv(8, (3, 3), 2, feature_group_count=8, conv_general_dilated=self.convolve)(x)
            x = nn.Dropout(0.3, deterministic=False)(nn.BatchNorm(False)(x))
            return nn.avg_pool(nn.max_pool(nn.ConvTranspose(4, (3, 3), (2, 2))(x), (2, 2)), (3, 3))

    variables = Net().init(key := jax.random.key(0), X)

    def loss(params, net):
        y, state = net.apply({**variables, "params": params}, X, rngs=key, mutable="batch_stats")
        return jnp.mean(y**2), state

    def step(fn, net):
        return jax.jit(jax.grad(fn, has_aux=True), static_argnums=1)(variables["params"], net)

    expected = step(loss, Net())
    assert_close(step(jaxops.accelerate(loss), Net()), expected)
    assert_close(step(loss, Net(jaxops.conv_general_dilated)), expected)
    for name, extra in (("max_pool", ()), ("avg_pool", (False,))):
        ours, theirs = (
            getattr(library, name)(X, (3, 2), (2, 1), "SAME", *extra) for library in (jaxops, nn)
        )
        assert_close(ours, theirs)


@pytest.fixture
def nnx():
    return pytest.importorskip("flax.nnx")


def nnx_model(nnx):
    rngs = nnx.Rngs(0)
    convolution = nnx.Conv(8, 8, (3, 3), feature_group_count=8, rngs=rngs)
    return nnx.Sequential(convolution, nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.3, rngs=rngs))


def numbers(nnx, model):
    return nnx.state(model, nnx.Not(nnx.RngKey))


def test_flax_nnx_keeps_its_updates(nnx):
    def loss(model, x):
        model.mean = nnx.BatchStat(x.mean())
        return jnp.mean(model(x) ** 3)

    def train(wrap):
        model = nnx_model(nnx)
        gradients = [nnx.jit(nnx.grad(wrap(loss)))(model, X) for _ in range(2)]
        outputs = wrap(model)(X), wrap(model.__call__)(X)
        assert wrap(lambda model: {"same": model})(model)["same"] is model
        return gradients, outputs, numbers(nnx, model)

    assert_close(train(jaxops.accelerate), train(lambda fn: fn), 1e-4)


def test_a_module_that_is_closed_over_says_what_to_write(nnx):
    model = nnx_model(nnx)
    with pytest.raises(Exception, match=r"accelerate\(lambda model, x") as caught:
        jaxops.accelerate(lambda x: model(x))(X)
    assert caught.typename == "TraceContextError"
    model.eval()
    assert_close(jaxops.accelerate(lambda x: model(x))(X), model(X))
