"""Functions of each element. The result has the dtype of the array."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxops.mxnet.ndarray._array import Arithmetic, NDArray, combine
from jaxops.mxnet.ndarray._function import Function, deliver, function, method


def _unary(name: str, formula: Callable[[np.ndarray], Any], meaning: str) -> Function:
    def apply(data: np.ndarray) -> np.ndarray:
        return formula(data).astype(data.dtype, copy=False)

    apply.__name__ = apply.__qualname__ = name
    apply.__doc__ = f"{meaning}, for each element `x`."
    return method(apply)


def _binary(name: str, formula: Arithmetic, meaning: str) -> Callable[..., Any]:
    def apply(lhs: Any, rhs: Any, out: NDArray | None = None, name: Any = None) -> Any:
        if isinstance(lhs, NDArray) or isinstance(rhs, NDArray):
            result = combine(formula, lhs, rhs)
            return result if out is None else deliver(result, out)
        if np.isscalar(lhs) and np.isscalar(rhs):
            return formula(lhs, rhs).item()
        raise TypeError(
            f"nd.{apply.__name__} takes NDArrays and numbers, but got a {type(lhs).__name__} and a "
            f"{type(rhs).__name__}. Use nd.array inside an operator class, and jax.numpy outside."
        )

    apply.__name__ = apply.__qualname__ = name
    apply.__doc__ = f"{meaning}, for NDArrays that broadcast or for numbers."
    return apply


def _round_away(x: np.ndarray) -> np.ndarray:
    whole = np.trunc(x)
    return whole + np.sign(x) * (np.abs(x - whole) >= 0.5)


abs = _unary("abs", np.abs, "`|x|`")
ceil = _unary("ceil", np.ceil, "`x` rounded up")
cos = _unary("cos", np.cos, "`cos(x)`")
exp = _unary("exp", np.exp, "`exp(x)`")
expm1 = _unary("expm1", np.expm1, "`exp(x) - 1`")
floor = _unary("floor", np.floor, "`x` rounded down")
log = _unary("log", np.log, "`log(x)`")
log1p = _unary("log1p", np.log1p, "`log(1 + x)`")
negative = _unary("negative", np.negative, "`-x`")
reciprocal = _unary("reciprocal", lambda x: 1 / x, "`1 / x`")
relu = _unary("relu", lambda x: np.maximum(x, 0), "`max(x, 0)`")
round = _unary("round", _round_away, "The integer nearest `x`, with halves away from zero")
rsqrt = _unary("rsqrt", lambda x: 1 / np.sqrt(x), "`1 / sqrt(x)`")
sigmoid = _unary("sigmoid", lambda x: 1 / (1 + np.exp(-x)), "`1 / (1 + exp(-x))`")
sign = _unary("sign", np.sign, "The sign of `x`")
sin = _unary("sin", np.sin, "`sin(x)`")
sqrt = _unary("sqrt", np.sqrt, "`sqrt(x)`")
square = _unary("square", np.square, "`x * x`")
tanh = _unary("tanh", np.tanh, "`tanh(x)`")

add = _binary("add", np.add, "`lhs + rhs`")
subtract = _binary("subtract", np.subtract, "`lhs - rhs`")
multiply = _binary("multiply", np.multiply, "`lhs * rhs`")
divide = _binary("divide", np.divide, "`lhs / rhs`")
power = _binary("power", np.power, "`lhs ** rhs`")
maximum = _binary("maximum", np.maximum, "The greater of `lhs` and `rhs`")
minimum = _binary("minimum", np.minimum, "The lesser of `lhs` and `rhs`")


@method
def clip(data: np.ndarray, a_min: float, a_max: float) -> np.ndarray:
    """`data`, limited to the range from `a_min` to `a_max`."""
    return np.clip(data, a_min, a_max).astype(data.dtype, copy=False)


@function
def cast(data: np.ndarray, dtype: Any) -> np.ndarray:
    """`data` in another dtype."""
    return data.astype(dtype, copy=False)


@function
def where(condition: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """`x` where `condition` is not zero, else `y`. A vector of conditions picks whole rows."""
    if condition.ndim == 1:
        condition = condition.reshape(-1, *[1] * (np.ndim(x) - 1))
    return np.where(condition, x, y)
