"""`mx.nd.random`: numbers that follow from the `key` of the call. They are not MXNet's stream."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxops.mxnet._scope import KEY_REMEDY, current
from jaxops.mxnet._surface import missing_from
from jaxops.mxnet.ndarray._array import NDArray
from jaxops.mxnet.ndarray._function import deliver, or_float32

__all__ = ["normal", "randint", "uniform"]


def uniform(
    low: Any = 0,
    high: Any = 1,
    shape: Any = None,
    dtype: Any = None,
    ctx: Any = None,
    out: NDArray | None = None,
) -> NDArray:
    """Numbers spread evenly from `low` to `high`."""
    return _draw(np.random.uniform, low, high, shape, or_float32(dtype), out)


def normal(
    loc: Any = 0,
    scale: Any = 1,
    shape: Any = None,
    dtype: Any = None,
    ctx: Any = None,
    out: NDArray | None = None,
) -> NDArray:
    """Normal numbers with mean `loc` and standard deviation `scale`."""
    return _draw(np.random.normal, loc, scale, shape, or_float32(dtype), out)


def randint(
    low: int,
    high: int,
    shape: Any = None,
    dtype: Any = None,
    ctx: Any = None,
    out: NDArray | None = None,
) -> NDArray:
    """Integers from `low` up to, and without, `high`."""
    return _draw(np.random.randint, low, high, shape, np.int32 if dtype is None else dtype, out)


def _draw(
    sample: Callable[..., Any], first: Any, second: Any, shape: Any, dtype: Any, out: NDArray | None
) -> NDArray:
    if current.scope is None:
        raise RuntimeError("mx.nd.random draws only inside an operator class. Use jax.random here.")
    if not current.scope.is_seeded:
        raise RuntimeError(f"the operator used mx.nd.random, but the call has no key. {KEY_REMEDY}")
    if shape is None:
        shape = () if out is None else out.shape[np.ndim(first) :]
    shape = tuple(shape) if np.iterable(shape) else (shape,)
    # Parameters that are arrays give `shape` numbers for each of their elements.
    size = (*np.broadcast_shapes(np.shape(first), np.shape(second)), *shape)
    first, second = (np.asarray(x)[..., *[None] * len(shape)] for x in (first, second))
    return deliver(np.asarray(sample(first, second, size), dtype), out)


__getattr__ = missing_from("mx.nd.random")
