"""PyTorch as the reference. Importing this skips a test file where PyTorch is missing."""

import importlib
import random

import jax
import numpy as np
import pytest
from support import assert_close, normal, value_and_grads

torch = pytest.importorskip("torch")
jaxops_torch = importlib.import_module("jaxops.torch")
nn, F = torch.nn, torch.nn.functional

KEY = jax.random.key(3)


def seed_like(key):
    """Seed the global generators as a call with this key does."""
    seed = int(jax.random.bits(key))
    torch.manual_seed(seed)
    np.random.seed([seed, 1])
    random.seed(seed)


def tensor(x, dtype=None):
    return torch.tensor(np.asarray(x), dtype=dtype)


def numpy(tree):
    return jax.tree.map(lambda t: t.numpy(force=True), tree)


def torch_value_and_grads(fn, *args):
    """`support.value_and_grads` by PyTorch alone, in JAX's convention for complex numbers."""
    args = jax.tree.map(lambda x: tensor(x).requires_grad_(), args)
    value = fn(*jax.tree.map(torch.clone, args))
    for y in jax.tree.leaves(value):
        if y.requires_grad:
            cotangent = normal(*y.shape, dtype=numpy(y).dtype, seed=7)
            y.backward(tensor(cotangent).conj(), retain_graph=True)
    grads = jax.tree.map(lambda x: torch.zeros_like(x) if x.grad is None else x.grad.conj(), args)
    return numpy((value, grads))


def assert_matches_torch(op, fn, *args, wrap=jax.jit):
    actual = wrap(lambda *args: value_and_grads(op, *args))(*args)
    assert_close(actual, torch_value_and_grads(fn, *args))


def assert_matches_module(from_module, module, x, *rest, is_train=False, **keywords):
    """The output and the gradients of parameters and `x` are those of the module itself."""
    apply, params, _ = from_module(module)

    def ours(params, x):
        result = apply(params, x, *rest, is_train=is_train, key=KEY, **keywords)
        return result[0] if is_train else result

    def theirs(params, x):
        named = {k: tensor(v) if isinstance(v, np.ndarray) else v for k, v in keywords.items()}
        seed_like(KEY)
        return torch.func.functional_call(module, params, (x, *map(tensor, rest)), named)

    module.train(is_train)
    assert_matches_torch(ours, theirs, params, x)


class Wrapped(nn.Module):
    """`fn(self, *inputs)` as a module with the given attributes."""

    def __init__(self, fn, **attributes):
        super().__init__()
        self.fn = fn
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *inputs):
        return self.fn(self, *inputs)


def is_real(x):
    return type(x) is torch.Tensor
