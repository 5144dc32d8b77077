"""Sorting, and finding the largest and smallest. Equal elements keep their order."""

from typing import Any

import numpy as np

from jaxops.mxnet._surface import check_choice, defined_in
from jaxops.mxnet.ndarray._function import method, or_float32


def _position(find: Any, data: np.ndarray, axis: int | None, keepdims: bool) -> np.ndarray:
    return find(data, axis, keepdims=bool(keepdims)).astype(data.dtype)


@method
def argmax(data: np.ndarray, axis: int | None = None, keepdims: bool = False) -> np.ndarray:
    """Where the maximum is along `axis`, in the dtype of `data`."""
    return _position(np.argmax, data, axis, keepdims)


@method
def argmin(data: np.ndarray, axis: int | None = None, keepdims: bool = False) -> np.ndarray:
    """Where the minimum is along `axis`, in the dtype of `data`."""
    return _position(np.argmin, data, axis, keepdims)


@method
def argmax_channel(data: np.ndarray) -> np.ndarray:
    """`argmax` along axis 1."""
    return np.argmax(data, 1).astype(data.dtype)


@method
def sort(data: np.ndarray, axis: int | None = -1, is_ascend: bool = True) -> np.ndarray:
    """The elements in order along `axis`; with `None`, all of them."""
    return np.take_along_axis(data, _order(data, axis, is_ascend), axis)


@method
def argsort(
    data: np.ndarray, axis: int | None = -1, is_ascend: bool = True, dtype: Any = None
) -> np.ndarray:
    """The indices that `sort` would take, in float32 unless `dtype` is given."""
    return _indices_in(dtype, _order(data, axis, is_ascend))


@method
def topk(
    data: np.ndarray,
    axis: int | None = -1,
    k: int = 1,
    ret_typ: str = "indices",
    is_ascend: bool = False,
    dtype: Any = None,
) -> Any:
    """The `k` largest along `axis`, as `indices`, `value`, `both` or a `mask`. `k=0` takes all."""
    check_choice("topk", "ret_typ", ret_typ, ("both", "indices", "mask", "value"))
    source, axis = (data.ravel(), 0) if axis is None else (data, axis)
    size = source.shape[axis]
    if k > size:
        raise ValueError(f"nd.topk got k={k} for {size} elements. Pass at most {size}.")
    top = _order(source, axis, is_ascend).take(range(k if k > 0 else size), axis)
    if ret_typ == "mask":
        mask = np.zeros_like(source)
        np.put_along_axis(mask, top, 1, axis)
        return mask.reshape(data.shape)
    if ret_typ == "indices":
        return _indices_in(dtype, top)
    values = np.take_along_axis(source, top, axis)
    return values if ret_typ == "value" else [values, _indices_in(dtype, top)]


def _order(data: np.ndarray, axis: int | None, is_ascend: bool) -> np.ndarray:
    if is_ascend:
        return np.argsort(data, axis, kind="stable")
    # Negating would overflow an integer; inverting its bits reverses the order just the same.
    return np.argsort(~data if data.dtype.kind in "biu" else -data, axis, kind="stable")


def _indices_in(dtype: Any, indices: np.ndarray) -> np.ndarray:
    converted = indices.astype(or_float32(dtype))
    if (converted != indices).any():
        raise ValueError(f"{converted.dtype} cannot hold every index exactly. Pass dtype='int64'.")
    return converted


__all__ = defined_in(globals())
