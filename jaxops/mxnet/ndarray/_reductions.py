"""Functions along axes. A reduction keeps the array's dtype, and a full one has shape `(1,)`."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from jaxops.mxnet.ndarray._function import Function, function, method


def _reduction(reduce: Callable[..., Any], meaning: str) -> Function:
    def apply(
        data: np.ndarray, axis: Any = None, keepdims: bool = False, exclude: bool = False
    ) -> np.ndarray:
        axes = () if axis is None else normalize_axis_tuple(axis, data.ndim)
        if exclude or not axes:
            axes = tuple(other for other in range(data.ndim) if other not in axes)
        return reduce(data, axis=axes, keepdims=bool(keepdims)).astype(data.dtype, copy=False)

    apply.__name__ = apply.__qualname__ = reduce.__name__
    apply.__doc__ = f"The {meaning} over `axis`, or with `exclude` over the other axes."
    return method(apply)


sum = _reduction(np.sum, "sum")
mean = _reduction(np.mean, "mean")
prod = _reduction(np.prod, "product")
max = _reduction(np.max, "maximum")
min = _reduction(np.min, "minimum")


@method
def norm(data: np.ndarray, ord: int = 2, axis: Any = None, *, keepdims: bool = False) -> np.ndarray:
    """The vector norm over `axis`, or of all the elements."""
    return np.linalg.vector_norm(data, ord=ord, axis=axis, keepdims=bool(keepdims))


@method
def argmax(data: np.ndarray, axis: int | None = None, keepdims: bool = False) -> np.ndarray:
    """Where the maximum is along `axis`, in the dtype of `data`."""
    return np.argmax(data, axis, keepdims=bool(keepdims)).astype(data.dtype)


@method
def argmin(data: np.ndarray, axis: int | None = None, keepdims: bool = False) -> np.ndarray:
    """Where the minimum is along `axis`, in the dtype of `data`."""
    return np.argmin(data, axis, keepdims=bool(keepdims)).astype(data.dtype)


@method
def pick(data: np.ndarray, index: np.ndarray, axis: int = -1, keepdims: bool = False) -> np.ndarray:
    """One element along `axis` for each entry of `index`, which is clipped to the axis."""
    shape = list(data.shape)
    shape[axis] = 1
    places = np.clip(index.astype(np.intp), 0, data.shape[axis] - 1).reshape(shape)
    picked = np.take_along_axis(data, places, axis)
    return picked if keepdims else picked.squeeze(axis)


def _shifted(data: np.ndarray, axis: Any, temperature: float | None = None) -> np.ndarray:
    shifted = data - data.max(axis, keepdims=True)
    return shifted if temperature is None else shifted / float(temperature)


def _softmax(data: np.ndarray, axis: Any, temperature: float | None = None) -> np.ndarray:
    weights = np.exp(_shifted(data, axis, temperature))
    return weights / weights.sum(axis, keepdims=True)


@method
def softmax(data: np.ndarray, *, axis: int = -1, temperature: float | None = None) -> np.ndarray:
    """`exp(data / temperature)`, scaled to sum to 1 along `axis`."""
    return _softmax(data, axis, temperature)


@method
def log_softmax(data: np.ndarray, axis: int = -1, temperature: float | None = None) -> np.ndarray:
    """The logarithm of `softmax`."""
    shifted = _shifted(data, axis, temperature)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


@function
def SoftmaxOutput(
    data: np.ndarray,
    label: Any = None,
    *,
    multi_output: bool = False,
    preserve_shape: bool = False,
    **gradient_options: Any,
) -> np.ndarray:
    """Softmax over each sample; over axis 1 with `multi_output`, or the last with `preserve_shape`.

    The label and the other options bear only on MXNet's gradient, which a class never takes.
    """
    axis = 1 if multi_output else -1 if preserve_shape else tuple(range(1, data.ndim))
    return _softmax(data, axis)
