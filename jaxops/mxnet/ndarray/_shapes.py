"""Rearranging elements. Each of these copies; of MXNet's, only `NDArray.reshape` is a view."""

from typing import Any

import numpy as np

from jaxops.mxnet.ndarray._array import NDArray
from jaxops.mxnet.ndarray._function import function, method


@function
def reshape(data: np.ndarray, shape: Any, reverse: bool = False) -> NDArray:
    """`data` in another shape, with the codes of `NDArray.reshape`."""
    return NDArray(data).reshape(shape, reverse=reverse)


@method
def reshape_like(lhs: np.ndarray, rhs: np.ndarray) -> np.ndarray:
    """`lhs` in the shape of `rhs`."""
    return lhs.reshape(rhs.shape)


@method
def flatten(data: np.ndarray) -> np.ndarray:
    """A matrix with one row for each entry of the first axis."""
    return data.reshape(len(data), -1)


@method
def expand_dims(data: np.ndarray, axis: int) -> np.ndarray:
    """`data` with a new axis of size 1."""
    return np.expand_dims(data, axis)


@method
def squeeze(data: np.ndarray, axis: Any = None) -> np.ndarray:
    """`data` without its axes of size 1, or without those named."""
    return data.squeeze(axis)


@method
def transpose(data: np.ndarray, axes: Any = None) -> np.ndarray:
    """`data` with its axes in the given order, or reversed."""
    return data.transpose(axes or None)


@method
def swapaxes(data: np.ndarray, dim1: int = 0, dim2: int = 0) -> np.ndarray:
    """`data` with two axes exchanged."""
    return data.swapaxes(dim1, dim2)


@method
def tile(data: np.ndarray, reps: Any) -> np.ndarray:
    """The whole of `data`, repeated `reps` times along each axis."""
    return np.tile(data, reps)


@method
def repeat(data: np.ndarray, repeats: int, axis: int | None = None) -> np.ndarray:
    """Each element of `data`, repeated along `axis`."""
    return data.repeat(repeats, axis)


@method
def broadcast_to(data: np.ndarray, shape: Any) -> np.ndarray:
    """`data` stretched to `shape`, in which 0 keeps a size."""
    sizes = [size or data.shape[axis - len(shape)] for axis, size in enumerate(shape)]
    return np.broadcast_to(data, sizes)


@method
def slice_axis(data: np.ndarray, axis: int, begin: int, end: int | None) -> np.ndarray:
    """The part of `data` from `begin` up to `end` along `axis`."""
    return data.swapaxes(0, axis)[begin:end].swapaxes(0, axis)


@function
def concat(*data: np.ndarray, dim: int = 1) -> np.ndarray:
    """Arrays joined along the axis `dim`."""
    return np.concatenate(data, dim)


@function
def stack(*data: np.ndarray, axis: int = 0) -> np.ndarray:
    """Arrays joined along a new axis."""
    return np.stack(data, axis)
