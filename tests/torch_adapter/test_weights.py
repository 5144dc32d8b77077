"""Writing trained values back into a module."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, assert_fails, normal
from torch_adapter.helpers import jaxops_torch, nn, numpy, tensor, torch


def test_load_params_writes_in_place():
    module = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)).double()
    weight, x = module[0].weight, normal(4, 3)
    apply, params, _ = jaxops_torch.from_torch_module(module)
    params = jax.tree.map(lambda p: p + 1, params)
    _, state = apply(params, x, is_train=True)
    jaxops_torch.load_params(module, params, state)
    assert module[0].weight is weight
    assert (weight.dtype, weight.requires_grad) == (torch.float64, True)
    assert_close(numpy(module.eval()(tensor(x).double())), apply(params, x, state=state))


def test_load_params_in_bfloat16():
    module = nn.Linear(1, 1).bfloat16()
    jaxops_torch.load_params(module, {"bias": jnp.full(1, 1.5, jnp.bfloat16)})
    assert module.bias.item() == 1.5


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"mean": np.ones(2)}, r"\['mean'\], which the module lacks"),
        ({"running_mean": np.ones(())}, r"has shape \(\), not \(2,\)"),
        (np.ones(2), "`state` is a ndarray"),
    ],
)
def test_a_mistake_writes_nothing(state, message):
    module = nn.BatchNorm1d(2)
    assert_fails(
        jaxops_torch.load_params,
        module,
        {"bias": np.ones(2)},
        state,
        match=message,
        raises=(TypeError, ValueError),
    )
    assert not module.bias.any()
