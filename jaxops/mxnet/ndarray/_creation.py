"""New NDArrays. They are float32 unless told otherwise, and on the host whatever their `ctx`."""

from typing import Any

import numpy as np

from jaxops.mxnet._surface import DENSE_ONLY, defined_in
from jaxops.mxnet.ndarray._array import NDArray
from jaxops.mxnet.ndarray._function import function, method, or_float32


def array(source_array: Any, ctx: Any = None, dtype: Any = None) -> NDArray:
    """A copy of the source. It is float32, unless the source is an NDArray or `dtype` is given."""
    if dtype is None and isinstance(source_array, NDArray):
        return source_array.copy()
    if hasattr(source_array, "todense"):
        raise TypeError(f"nd.array got a {type(source_array).__name__}. {DENSE_ONLY}")
    return NDArray(np.array(source_array, or_float32(dtype), order="C"))


@function
def full(shape: Any, val: float, ctx: Any = None, dtype: Any = None) -> np.ndarray:
    """An array of one value."""
    return np.full(shape, val, or_float32(dtype))


@function
def zeros(shape: Any, ctx: Any = None, dtype: Any = None, stype: str | None = None) -> np.ndarray:
    """An array of zeros."""
    if stype not in (None, "default"):
        raise ValueError(f"nd.zeros got stype={stype!r}. {DENSE_ONLY}")
    return np.zeros(shape, or_float32(dtype))


@function
def ones(shape: Any, ctx: Any = None, dtype: Any = None) -> np.ndarray:
    """An array of ones."""
    return np.ones(shape, or_float32(dtype))


@method
def zeros_like(data: np.ndarray) -> np.ndarray:
    """Zeros of the shape and dtype of `data`."""
    return np.zeros_like(data)


@method
def ones_like(data: np.ndarray) -> np.ndarray:
    """Ones of the shape and dtype of `data`."""
    return np.ones_like(data)


@function
def arange(
    start: float,
    stop: float | None = None,
    step: float = 1.0,
    repeat: int = 1,
    *,
    ctx: Any = None,
    dtype: Any = None,
) -> np.ndarray:
    """Evenly spaced numbers short of `stop`, each `repeat` times."""
    return np.arange(start, stop, step).repeat(repeat).astype(or_float32(dtype))


@function
def linspace(
    start: float, stop: float, num: int, endpoint: bool = True, ctx: Any = None, dtype: Any = None
) -> np.ndarray:
    """`num` evenly spaced numbers."""
    return np.linspace(start, stop, num, endpoint).astype(or_float32(dtype))


@function
def eye(N: int, M: int = 0, k: int = 0, ctx: Any = None, dtype: Any = None) -> np.ndarray:
    """A matrix with ones on the `k`th diagonal. It is square unless `M` is given."""
    return np.eye(N, M or N, k, or_float32(dtype))


@method
def one_hot(
    indices: np.ndarray, depth: int, on_value: float = 1, off_value: float = 0, dtype: Any = None
) -> np.ndarray:
    """A new last axis with `on_value` at each index. An index out of range marks nothing."""
    is_on = indices.astype(np.intp)[..., None] == np.arange(depth)
    return np.where(is_on, on_value, off_value).astype(or_float32(dtype))


empty = zeros

__all__ = defined_in(globals())
