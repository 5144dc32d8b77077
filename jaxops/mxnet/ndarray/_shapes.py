"""Rearranging elements. Each of these copies; of MXNet's, only `NDArray.reshape` is a view."""

from typing import Any

import numpy as np

from jaxops.mxnet._surface import defined_in
from jaxops.mxnet.ndarray._array import NDArray
from jaxops.mxnet.ndarray._function import function, method


@function
def reshape(data: np.ndarray, shape: Any, reverse: bool = False) -> NDArray:
    """`data` in another shape, with the codes of `NDArray.reshape`."""
    return NDArray(data).reshape(shape, reverse=reverse)


@method
def reshape_like(
    lhs: np.ndarray,
    rhs: np.ndarray,
    lhs_begin: int | None = None,
    lhs_end: int | None = None,
    rhs_begin: int | None = None,
    rhs_end: int | None = None,
) -> np.ndarray:
    """`lhs` in the shape of `rhs`, or a range of its axes in the shape of a range of those."""
    shape = list(lhs.shape)
    shape[lhs_begin:lhs_end] = rhs.shape[rhs_begin:rhs_end]
    return lhs.reshape(shape)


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
def broadcast_axes(data: np.ndarray, axis: Any = (), size: Any = ()) -> np.ndarray:
    """`data` with each `axis` stretched to its `size`."""
    return _stretched(data, axis, size)


@method
def broadcast_like(
    lhs: np.ndarray, rhs: np.ndarray, lhs_axes: Any = None, rhs_axes: Any = None
) -> np.ndarray:
    """`lhs` stretched to the shape of `rhs`, or its `lhs_axes` to the sizes of `rhs_axes`."""
    if lhs_axes is None and rhs_axes is None:
        return np.broadcast_to(lhs, rhs.shape)
    return _stretched(lhs, lhs_axes, np.take(rhs.shape, rhs_axes))


def _stretched(data: np.ndarray, axes: Any, sizes: Any) -> np.ndarray:
    shape = list(data.shape)
    for axis, size in zip(np.ravel(axes), np.ravel(sizes), strict=True):
        shape[axis] = size
    return np.broadcast_to(data, shape)


@method
def flip(data: np.ndarray, axis: Any) -> np.ndarray:
    """`data` reversed along one axis or several."""
    return np.flip(data, axis)


@function
def moveaxis(tensor: np.ndarray, source: Any, destination: Any) -> np.ndarray:
    """`tensor` with axes moved to new places."""
    return np.moveaxis(tensor, source, destination)


@method
def depth_to_space(data: np.ndarray, block_size: int) -> np.ndarray:
    """NCHW images, with channels spread out over square blocks of pixels."""
    n, _, h, w = data.shape
    blocks = data.reshape(n, block_size, block_size, -1, h, w)
    return blocks.transpose(0, 3, 4, 1, 5, 2).reshape(n, -1, h * block_size, w * block_size)


@method
def space_to_depth(data: np.ndarray, block_size: int) -> np.ndarray:
    """The inverse of `depth_to_space`."""
    n, c, h, w = data.shape
    blocks = data.reshape(n, c, h // block_size, block_size, w // block_size, block_size)
    return blocks.transpose(0, 3, 5, 1, 2, 4).reshape(n, -1, h // block_size, w // block_size)


@method
def shape_array(data: np.ndarray) -> np.ndarray:
    """The shape of `data`, in int64."""
    return np.array(data.shape, np.int64)


@method
def size_array(data: np.ndarray) -> np.ndarray:
    """The number of elements in `data`, in int64."""
    return np.array(data.size, np.int64)


@function
def concat(*data: np.ndarray, dim: int = 1) -> np.ndarray:
    """Arrays joined along the axis `dim`."""
    return np.concatenate(data, dim)


@function
def concatenate(arrays: list[NDArray], axis: int = 0, always_copy: bool = True) -> np.ndarray:
    """A list of arrays joined along `axis`."""
    return np.concatenate(arrays, axis)


@function
def stack(*data: np.ndarray, axis: int = 0) -> np.ndarray:
    """Arrays joined along a new axis."""
    return np.stack(data, axis)


Concat = concat
Flatten = flatten
Reshape = reshape
SwapAxis = swapaxes
broadcast_axis = broadcast_axes
reverse = flip

__all__ = defined_in(globals())
