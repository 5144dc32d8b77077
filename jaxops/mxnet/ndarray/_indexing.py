"""Slicing, splitting and picking elements. Each of these copies. Indices may be floats."""

import builtins
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from jaxops.mxnet._surface import check_choice, defined_in
from jaxops.mxnet.ndarray._array import slices
from jaxops.mxnet.ndarray._function import function, method


@method
def slice(data: np.ndarray, begin: Any, end: Any, step: Any = ()) -> np.ndarray:
    """The part of `data` from `begin` up to `end`, which have an entry for each leading axis."""
    return data[slices(begin, end, step)]


@method
def slice_axis(data: np.ndarray, axis: int, begin: int, end: int | None) -> np.ndarray:
    """The part of `data` from `begin` up to `end` along `axis`."""
    return data.swapaxes(0, axis)[begin:end].swapaxes(0, axis)


@method
def slice_like(data: np.ndarray, shape_like: np.ndarray, axes: Any = ()) -> np.ndarray:
    """The start of `data`, as long as `shape_like` is along `axes`, or along all."""
    index = [builtins.slice(None)] * data.ndim
    for axis in normalize_axis_tuple(() if axes is None else axes, data.ndim) or range(data.ndim):
        if shape_like.shape[axis] > data.shape[axis]:
            raise ValueError(
                f"nd.slice_like cannot cut {data.shape} to {shape_like.shape} along axis {axis}. "
                "Pass the larger array first, or leave that axis out of `axes`."
            )
        index[axis] = builtins.slice(shape_like.shape[axis])
    return data[*index]


@method
def split(data: np.ndarray, num_outputs: int, axis: int = 1, squeeze_axis: bool = False) -> Any:
    """A list of equal parts along `axis`. A single part comes without the list."""
    return _split(data, num_outputs, axis, squeeze_axis)


@method
def split_v2(
    ary: np.ndarray, indices_or_sections: Any, axis: int = 0, squeeze_axis: bool = False
) -> Any:
    """`split`, into a number of equal parts or at a tuple of indices."""
    return _split(ary, indices_or_sections, axis, squeeze_axis)


def _split(data: np.ndarray, cuts: Any, axis: int, squeeze_axis: bool) -> Any:
    parts = [part.squeeze(axis) if squeeze_axis else part for part in np.split(data, cuts, axis)]
    return parts[0] if len(parts) == 1 else parts


@method
def take(a: np.ndarray, indices: np.ndarray, axis: int = 0, mode: Any = "clip") -> np.ndarray:
    """The slices at `indices` along `axis`. Out of range, they `clip`, `wrap` or `raise`."""
    return a.take(indices.astype(np.intp), axis, mode=mode)


@method
def pick(
    data: np.ndarray, index: np.ndarray, axis: int = -1, keepdims: bool = False, mode: str = "clip"
) -> np.ndarray:
    """One element along `axis` for each entry of `index`. Out of range, they `clip` or `wrap`."""
    check_choice("pick", "mode", mode, ("clip", "wrap"))
    shape = list(data.shape)
    size, shape[axis] = shape[axis], 1
    places = index.astype(np.intp).reshape(shape)
    places = places % size if mode == "wrap" else places.clip(0, size - 1)
    picked = np.take_along_axis(data, places, axis)
    return picked if keepdims else picked.squeeze(axis)


@function
def batch_take(a: np.ndarray, indices: np.ndarray) -> Any:
    """One element of each row of a matrix."""
    return pick(a, indices)


@function
def fill_element_0index(lhs: np.ndarray, mhs: np.ndarray, rhs: np.ndarray) -> np.ndarray:
    """The matrix `lhs`, with `mhs[i]` in column `rhs[i]` of each row `i`."""
    filled = lhs.copy()
    filled[np.arange(len(lhs)), rhs.astype(np.intp)] = mhs
    return filled


@function
def gather_nd(data: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """`data[indices[0], indices[1], ...]`."""
    return data[*indices.astype(np.intp)]


@function
def scatter_nd(data: np.ndarray, indices: np.ndarray, shape: Any) -> np.ndarray:
    """Zeros of `shape`, with `data` where `gather_nd` would read it."""
    result = np.zeros(shape, data.dtype)
    result[*indices.astype(np.intp)] = data
    return result


@method
def diag(data: np.ndarray, k: int = 0, axis1: int = 0, axis2: int = 1) -> np.ndarray:
    """The `k`th diagonal of two axes; from a vector, a matrix with that diagonal."""
    return np.diag(data, k) if data.ndim == 1 else data.diagonal(k, axis1, axis2)


@function
def ravel_multi_index(data: np.ndarray, shape: Any) -> np.ndarray:
    """Flat indices into `shape`, from a row of indices for each axis."""
    return np.tensordot(_strides(shape), data.astype(np.intp), 1).astype(data.dtype)


@function
def unravel_index(data: np.ndarray, shape: Any) -> np.ndarray:
    """A row of indices for each axis of `shape`, from flat indices."""
    rest, rows = data.astype(np.intp), []
    for stride in _strides(shape):
        row, rest = np.divmod(rest, stride)
        rows.append(row)
    return np.array(rows, data.dtype)


def _strides(shape: Any) -> np.ndarray:
    """The first size plays no part, so it may be -1, as in MXNet."""
    return np.cumprod([1, *shape[:0:-1]])[::-1]


SliceChannel = split
choose_element_0index = pick
crop = slice

__all__ = defined_in(globals())
