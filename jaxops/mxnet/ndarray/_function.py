"""Making a function of `mx.nd` from one that takes and returns NumPy arrays."""

import ast
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxops.mxnet.ndarray._array import NDArray

Function = Callable[..., Any]
"""Returns an NDArray, or a list of several."""


def function(fn: Callable[..., Any]) -> Function:
    """`fn` on NDArrays, with MXNet's `out` and `name`. Its result has an axis, and is no view."""
    quiet = np.errstate(all="ignore")(fn)

    @functools.wraps(fn)
    def on_ndarrays(*args: Any, out: Any = None, name: Any = None, **kwargs: Any) -> Any:
        try:
            result = quiet(*map(_unwrap, args), **{k: _unwrap(v) for k, v in kwargs.items()})
        except TypeError as error:
            if "unexpected keyword" in str(error):
                error.add_note("It is outside the part of MXNet that jaxops.mxnet supports.")
            raise
        if isinstance(result, list):
            outs = [None] * len(result) if out is None else out
            return [deliver(*pair) for pair in zip(result, outs, strict=True)]
        return deliver(result, out)

    return on_ndarrays


def method(fn: Callable[..., Any]) -> Function:
    """The same, for a function that is also a method of NDArray."""
    wrapped = function(fn)
    setattr(NDArray, fn.__name__, wrapped)
    return wrapped


def deliver(result: Any, out: NDArray | None) -> NDArray:
    """A copy of `result`, in `out` if there is one."""
    if out is None:
        return NDArray(np.array(result, order="C", ndmin=1))
    out[:] = result
    return out


def or_float32(dtype: Any) -> Any:
    return np.float32 if dtype is None else dtype


def _unwrap(value: Any) -> Any:
    if isinstance(value, NDArray):
        return value._data
    if isinstance(value, jax.Array):
        raise TypeError(
            "this function of mx.nd is for the NDArrays inside an operator class, but got a JAX "
            "array. Use jax.numpy; only Custom, pad, Activation and LeakyReLU take JAX arrays."
        )
    return _parse(value) if isinstance(value, str) else value


@functools.lru_cache(256)
def _parse(option: str) -> Any:
    """MXNet reads every option from text, so a class may pass on the strings that it was given."""
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(option, option))
    except (ValueError, SyntaxError):
        return option
