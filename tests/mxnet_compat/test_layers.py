"""`pad`, `Activation` and `LeakyReLU` on JAX arrays. test_recorded.py has them on NDArrays."""

import functools

import jax
import jax.numpy as jnp
import pytest
from mxnet_compat.declare import declare, output
from support import assert_close, assert_same_function, normal

from jaxops.mxnet import nd

X = normal(2, 3, 4, 5)
FLAT, PAIRS = (0, 0, 0, 0, 1, 2, 3, 0), ((0, 0), (0, 0), (1, 2), (3, 0))

LAYERS = [
    (nd.pad, {"mode": "edge", "pad_width": FLAT}, lambda x: jnp.pad(x, PAIRS, "edge")),
    (nd.pad, {"mode": "reflect", "pad_width": FLAT}, lambda x: jnp.pad(x, PAIRS, "reflect")),
    (
        nd.pad,
        {"mode": "constant", "pad_width": FLAT, "constant_value": 2},
        lambda x: jnp.pad(x, PAIRS, constant_values=2),
    ),
    (nd.Activation, {"act_type": "relu"}, jax.nn.relu),
    (nd.Activation, {"act_type": "sigmoid"}, jax.nn.sigmoid),
    (nd.Activation, {"act_type": "tanh"}, jnp.tanh),
    (nd.Activation, {"act_type": "softrelu"}, jax.nn.softplus),
    (nd.Activation, {"act_type": "softsign"}, jax.nn.soft_sign),
    (nd.Activation, {"act_type": "log_sigmoid"}, jax.nn.log_sigmoid),
    (nd.Activation, {"act_type": "mish"}, jax.nn.mish),
    (nd.LeakyReLU, {}, lambda x: jax.nn.leaky_relu(x, 0.25)),
    (nd.LeakyReLU, {"act_type": "elu"}, lambda x: jax.nn.elu(x, 0.25)),
    (nd.LeakyReLU, {"act_type": "selu"}, jax.nn.selu),
    (nd.LeakyReLU, {"act_type": "gelu"}, lambda x: jax.nn.gelu(x, approximate=False)),
]


@pytest.mark.parametrize(("layer", "options", "reference"), LAYERS)
def test_value_and_gradient(layer, options, reference):
    assert_same_function(functools.partial(layer, **options), reference, X)


def test_prelu_gives_gamma_a_gradient():
    assert_same_function(
        functools.partial(nd.LeakyReLU, act_type="prelu"),
        lambda x, gamma: jnp.where(x > 0, x, gamma[None, :, None, None] * x),
        X,
        normal(3),
    )


def test_numpy_arrays_give_jax_arrays():
    assert isinstance(nd.Activation(X, "relu"), jax.Array)


def test_layers_work_inside_a_class(run):
    op = declare(output(lambda x: nd.LeakyReLU(nd.pad(x, "edge", FLAT))[:, :, :4, :5] + 1))
    assert_close(run(op)(X), jax.nn.leaky_relu(jnp.pad(X, PAIRS, "edge"), 0.25)[:, :, :4, :5] + 1)
