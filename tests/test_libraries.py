"""Flax NNX and Equinox models train as they do with JAX's own functions."""

import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.special
from support import assert_close, normal

import jaxops

pytestmark = pytest.mark.usefixtures("default_promotion")

X, Y = normal(16, 4), normal(16, 2)
REFERENCE = types.SimpleNamespace(
    pad=jnp.pad,
    mul=jnp.multiply,
    gelu=jax.nn.gelu,
    erf=jax.lax.erf,
    loss=lambda x, y: jnp.square(x - y).mean(),
)


@pytest.fixture
def ours(custom_op):
    @custom_op
    def erf(x, *, ctx):
        ctx.slope = 2 / np.sqrt(np.pi) * np.exp(-x * x)
        return scipy.special.erf(x)

    erf.def_backward(lambda grad, ctx: grad * ctx.slope)
    return types.SimpleNamespace(
        pad=jaxops.pad, mul=jaxops.mul, gelu=jaxops.gelu, erf=erf, loss=jaxops.mse_criterion
    )


def train_flax(ops):
    nnx = pytest.importorskip("flax.nnx")

    class Model(nnx.Module):
        def __init__(self, rngs):
            self.first, self.last = nnx.Linear(6, 8, rngs=rngs), nnx.Linear(8, 2, rngs=rngs)
            self.activation, self.squash = ops.gelu, ops.erf
            self.scale = nnx.Param(jnp.ones(8))

        def __call__(self, x):
            x = self.first(ops.pad(x, ((0, 0), (1, 1)), "reflect"))
            return self.squash(self.last(self.activation(ops.mul(x, self.scale))))

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: ops.loss(model(X), Y))(model))

    model = Model(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.sgd(0.2), wrt=nnx.Param)
    for _ in range(10):
        step(model, optimizer)
    return nnx.state(model, nnx.Param)


def train_equinox(ops):
    def loss(model):
        padded = jax.vmap(lambda x: model(ops.pad(x, 1, "reflect")))
        return ops.loss(padded(X), Y)

    @eqx.filter_jit
    def step(model, state):
        updates, state = optimizer.update(eqx.filter_grad(loss)(model), state)
        return eqx.apply_updates(model, updates), state

    model, optimizer = (
        eqx.nn.MLP(6, 2, 8, 2, ops.gelu, ops.erf, key=jax.random.key(0)),
        optax.sgd(0.2),
    )
    state = optimizer.init(eqx.filter(model, eqx.is_array))
    for _ in range(10):
        model, state = step(model, state)
    return eqx.filter(model, eqx.is_array)


@pytest.mark.parametrize("train", [train_flax, train_equinox])
def test_training(train, ours):
    assert_close(train(ours), train(REFERENCE))
