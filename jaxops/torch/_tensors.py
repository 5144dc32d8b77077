"""Between NumPy arrays and PyTorch tensors."""

import collections
import functools
import numbers
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.tree_util import PyTreeDef
from torch._subclasses.fake_tensor import FakeTensor

# PyTorch cannot exchange these with NumPy, so they cross as integers of their size.
_AS_BITS = ("bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
_NAMES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128", *_AS_BITS),
)
TORCH_DTYPES = {jnp.dtype(name): getattr(torch, name) for name in _NAMES}
NUMPY_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}
_BITS = {dtype: np.dtype(f"i{dtype.itemsize}") for dtype in map(jnp.dtype, _AS_BITS)}


def to_tensor(array: np.ndarray) -> torch.Tensor:
    """A tensor on the memory of `array`."""
    bits = _BITS.get(array.dtype)
    if bits is None:
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(bits)).view(TORCH_DTYPES[array.dtype])


def to_array(tensor: torch.Tensor) -> np.ndarray:
    """The values of `tensor`, on its own memory where NumPy can read that."""
    if isinstance(tensor, FakeTensor):
        raise TypeError(
            "the code kept a tensor from the trial run that finds its shapes, as in a cache. "
            "Pass `infer`, and there is no trial run."
        )
    if tensor.layout is not torch.strided:
        tensor = tensor.detach().to_dense()
    dtype = numpy_dtype(tensor)
    bits = _BITS.get(dtype)
    if bits is None:
        return tensor.numpy(force=True)
    return tensor.detach().resolve_neg().view(TORCH_DTYPES[bits]).numpy(force=True).view(dtype)


def numpy_dtype(tensor: torch.Tensor) -> np.dtype:
    try:
        return NUMPY_DTYPES[tensor.dtype]
    except KeyError:
        raise TypeError(f"JAX has no dtype for {tensor.dtype}. Convert the tensor.") from None


def flatten_result(result: Any) -> tuple[list[torch.Tensor], PyTreeDef]:
    """The tensors that PyTorch code returned, and a structure that JAX knows."""
    leaves, tree = jax.tree.flatten(result)
    for leaf in leaves:
        if not isinstance(leaf, torch.Tensor):
            return jax.tree.flatten(_as_pytree(result))
    return leaves, tree


def _as_pytree(result: Any) -> Any:
    return jax.tree.map(_opened, result)


def _opened(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return leaf
    if isinstance(leaf, numbers.Number | np.ndarray | np.generic):
        return to_tensor(np.array(leaf))
    if isinstance(leaf, Mapping):
        return _as_pytree(dict(leaf))
    if isinstance(leaf, tuple) and hasattr(leaf, "n_fields"):  # As from torch.sort.
        return _named_tuple(type(leaf))(*_as_pytree(tuple(leaf)))
    raise TypeError(
        f"the result holds a {type(leaf).__name__}. Return tensors, or tuples, lists and dicts of "
        "them."
    )


@functools.cache
def _named_tuple(kind: Any) -> Any:
    return collections.namedtuple(kind.__name__, kind.__match_args__)
