"""Between NumPy arrays and PyTorch tensors."""

import jax.numpy as jnp
import numpy as np
import torch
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


def is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def memory_of(tensor: torch.Tensor) -> int:
    """An identity that a tensor shares with its views, `.data` and `.detach()`."""
    try:
        return tensor.untyped_storage()._cdata
    except (RuntimeError, ValueError):  # Sparse, batched and uninitialised tensors show none.
        return id(tensor)
