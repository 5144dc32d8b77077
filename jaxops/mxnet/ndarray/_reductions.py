"""Functions along axes. A reduction keeps the array's dtype, and a full one has shape `(1,)`."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from jaxops.mxnet._surface import check_choice, defined_in
from jaxops.mxnet.ndarray._function import Function, function, method


def _axes(data: np.ndarray, axis: Any, exclude: bool = False) -> tuple[int, ...]:
    """The axes to reduce. Naming none means all."""
    named = () if axis is None else normalize_axis_tuple(axis, data.ndim)
    if named and not exclude:
        return named
    return tuple(other for other in range(data.ndim) if other not in named)


def _widened(data: np.ndarray) -> np.ndarray:
    """In float16, a sum would stall and a square overflow."""
    return data.astype(np.float32) if data.dtype == np.float16 else data


def _reduction(reduce: Callable[..., Any], meaning: str) -> Function:
    def apply(
        data: np.ndarray, axis: Any = None, keepdims: bool = False, exclude: bool = False
    ) -> np.ndarray:
        result = reduce(_widened(data), axis=_axes(data, axis, exclude), keepdims=bool(keepdims))
        return result.astype(data.dtype, copy=False)

    apply.__name__ = apply.__qualname__ = reduce.__name__
    apply.__doc__ = f"The {meaning} over `axis`, or with `exclude` over the other axes."
    return method(apply)


sum = sum_axis = _reduction(np.sum, "sum")
mean = _reduction(np.mean, "mean")
prod = _reduction(np.prod, "product")
max = max_axis = _reduction(np.max, "maximum")
min = min_axis = _reduction(np.min, "minimum")
nansum = _reduction(np.nansum, "sum, leaving out NaN,")
nanprod = _reduction(np.nanprod, "product, leaving out NaN,")


@method
def norm(
    data: np.ndarray, ord: int = 2, axis: Any = None, out_dtype: Any = None, keepdims: bool = False
) -> np.ndarray:
    """The vector norm over `axis`, or of all the elements."""
    axes: Any = _axes(data, axis)
    result = np.linalg.vector_norm(_widened(data), ord=ord, axis=axes, keepdims=bool(keepdims))
    return result.astype(out_dtype or data.dtype)


@function
def moments(data: np.ndarray, axes: Any = None, keepdims: bool = False) -> list[np.ndarray]:
    """The mean and the variance over `axes`."""
    options: Any = {"axis": _axes(data, axes), "keepdims": bool(keepdims)}
    return [moment(_widened(data), **options).astype(data.dtype) for moment in (np.mean, np.var)]


@function
def cumsum(a: np.ndarray, axis: int | None = None, dtype: Any = None) -> np.ndarray:
    """The running sum along `axis`, or of all the elements."""
    return np.cumsum(a, axis, dtype or a.dtype)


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
def softmin(data: np.ndarray, axis: int = -1, temperature: float | None = None) -> np.ndarray:
    """The `softmax` of `-data`."""
    return _softmax(-data, axis, temperature)


@method
def log_softmax(data: np.ndarray, axis: int = -1, temperature: float | None = None) -> np.ndarray:
    """The logarithm of `softmax`."""
    shifted = _shifted(data, axis, temperature)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


@function
def softmax_cross_entropy(data: np.ndarray, label: np.ndarray) -> np.ndarray:
    """The sum over the rows of `-log(softmax(row)[label])`. MXNet floors each chance at 1e-8."""
    chances = _softmax(data, 1)[np.arange(len(data)), label.astype(np.intp)]
    return -np.log(np.maximum(chances, 1e-8)).sum()


@function
def SoftmaxActivation(data: np.ndarray, mode: str = "instance") -> np.ndarray:
    """Softmax over the last axis, or in mode `channel` over axis 1."""
    check_choice("SoftmaxActivation", "mode", mode, ("channel", "instance"))
    return _softmax(data, 1 if mode == "channel" else -1)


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


Softmax = SoftmaxOutput

__all__ = defined_in(globals())
