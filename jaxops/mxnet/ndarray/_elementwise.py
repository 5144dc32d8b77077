"""Functions of each element. The result has the dtype of the array."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special  # type: ignore[import-untyped]

from jaxops.mxnet._surface import defined_in
from jaxops.mxnet.ndarray._array import Arithmetic, NDArray, combine, remainder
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


def _log_gamma(x: np.ndarray) -> np.ndarray:
    return np.where(np.isinf(x), np.inf, special.gammaln(x))  # SciPy keeps the sign of -inf.


def _round_down(x: np.ndarray) -> np.ndarray:
    low, high = np.floor(x), np.ceil(x)
    return np.where(x - low <= high - x, low, high)


def _round_away(x: np.ndarray) -> np.ndarray:
    whole = np.trunc(x)
    return whole + np.sign(x) * (np.abs(x - whole) >= 0.5)


abs = _unary("abs", np.abs, "`|x|`")
arccos = _unary("arccos", np.arccos, "`arccos(x)`")
arccosh = _unary("arccosh", np.arccosh, "`arccosh(x)`")
arcsin = _unary("arcsin", np.arcsin, "`arcsin(x)`")
arcsinh = _unary("arcsinh", np.arcsinh, "`arcsinh(x)`")
arctan = _unary("arctan", np.arctan, "`arctan(x)`")
arctanh = _unary("arctanh", np.arctanh, "`arctanh(x)`")
cbrt = _unary("cbrt", np.cbrt, "The cube root of `x`")
ceil = _unary("ceil", np.ceil, "`x` rounded up")
cos = _unary("cos", np.cos, "`cos(x)`")
cosh = _unary("cosh", np.cosh, "`cosh(x)`")
degrees = _unary("degrees", np.degrees, "`x` radians in degrees")
erf = _unary("erf", special.erf, "The error function of `x`")
erfinv = _unary("erfinv", special.erfinv, "The inverse error function of `x`")
exp = _unary("exp", np.exp, "`exp(x)`")
expm1 = _unary("expm1", np.expm1, "`exp(x) - 1`")
fix = _unary("fix", np.trunc, "`x` rounded toward zero")
floor = _unary("floor", np.floor, "`x` rounded down")
gamma = _unary("gamma", special.gamma, "The gamma function of `x`")
gammaln = _unary("gammaln", _log_gamma, "`log(|gamma(x)|)`")
identity = BlockGrad = make_loss = stop_gradient = _unary("identity", lambda x: x, "`x`")
log = _unary("log", np.log, "`log(x)`")
log10 = _unary("log10", np.log10, "`log10(x)`")
log1p = _unary("log1p", np.log1p, "`log(1 + x)`")
log2 = _unary("log2", np.log2, "`log2(x)`")
logical_not = _unary("logical_not", np.logical_not, "`x == 0`")
negative = _unary("negative", np.negative, "`-x`")
radians = _unary("radians", np.radians, "`x` degrees in radians")
rcbrt = _unary("rcbrt", lambda x: 1 / np.cbrt(x), "`1 / cbrt(x)`")
reciprocal = _unary("reciprocal", lambda x: 1 / x, "`1 / x`")
relu = _unary("relu", lambda x: np.maximum(x, 0), "`max(x, 0)`")
rint = _unary("rint", _round_down, "The integer nearest `x`, with halves rounded down")
round = _unary("round", _round_away, "The integer nearest `x`, with halves away from zero")
rsqrt = _unary("rsqrt", lambda x: 1 / np.sqrt(x), "`1 / sqrt(x)`")
sigmoid = _unary("sigmoid", lambda x: 1 / (1 + np.exp(-x)), "`1 / (1 + exp(-x))`")
sign = _unary("sign", lambda x: np.sign(np.nan_to_num(x)), "The sign of `x`, which is 0 for NaN")
sin = _unary("sin", np.sin, "`sin(x)`")
sinh = _unary("sinh", np.sinh, "`sinh(x)`")
softsign = _unary("softsign", lambda x: x / (1 + np.abs(x)), "`x / (1 + |x|)`")
sqrt = _unary("sqrt", np.sqrt, "`sqrt(x)`")
square = _unary("square", np.square, "`x * x`")
tan = _unary("tan", np.tan, "`tan(x)`")
tanh = _unary("tanh", np.tanh, "`tanh(x)`")
trunc = _unary("trunc", np.trunc, "`x` rounded toward zero")

add = broadcast_add = broadcast_plus = elemwise_add = _binary("add", np.add, "`lhs + rhs`")
subtract = broadcast_sub = broadcast_minus = _binary("subtract", np.subtract, "`lhs - rhs`")
multiply = broadcast_mul = elemwise_mul = _binary("multiply", np.multiply, "`lhs * rhs`")
divide = broadcast_div = elemwise_div = true_divide = _binary("divide", np.divide, "`lhs / rhs`")
elemwise_sub = subtract
modulo = broadcast_mod = _binary("modulo", remainder, "`lhs % rhs`")
power = broadcast_power = _binary("power", np.power, "`lhs ** rhs`")
maximum = broadcast_maximum = _binary("maximum", np.maximum, "The greater of `lhs` and `rhs`")
minimum = broadcast_minimum = _binary("minimum", np.minimum, "The lesser of `lhs` and `rhs`")
broadcast_hypot = _binary("broadcast_hypot", np.hypot, "`sqrt(lhs**2 + rhs**2)`")
equal = broadcast_equal = _binary("equal", np.equal, "`lhs == rhs`")
not_equal = broadcast_not_equal = _binary("not_equal", np.not_equal, "`lhs != rhs`")
greater = broadcast_greater = _binary("greater", np.greater, "`lhs > rhs`")
greater_equal = broadcast_greater_equal = _binary("greater_equal", np.greater_equal, "`lhs >= rhs`")
lesser = broadcast_lesser = _binary("lesser", np.less, "`lhs < rhs`")
lesser_equal = broadcast_lesser_equal = _binary("lesser_equal", np.less_equal, "`lhs <= rhs`")
logical_and = broadcast_logical_and = _binary("logical_and", np.logical_and, "Both are not zero")
logical_or = broadcast_logical_or = _binary("logical_or", np.logical_or, "Either is not zero")
logical_xor = broadcast_logical_xor = _binary("logical_xor", np.logical_xor, "Just one is zero")


@function
def add_n(*args: np.ndarray) -> np.ndarray:
    """The sum of the arrays."""
    return functools.reduce(np.add, args)


@function
def hard_sigmoid(data: np.ndarray, alpha: float = 0.2, beta: float = 0.5) -> np.ndarray:
    """`clip(alpha * data + beta, 0, 1)`."""
    return np.clip(alpha * data + beta, 0, 1).astype(data.dtype, copy=False)


@function
def smooth_l1(data: np.ndarray, scalar: float = 1.0) -> np.ndarray:
    """`(scalar * x)**2 / 2` while `|x| < 1 / scalar**2`, and then `|x| - 0.5 / scalar**2`."""
    size, width = np.abs(data), 1 / np.square(data.dtype.type(scalar))
    loss = np.where(size > width, size - 0.5 * width, 0.5 * size * size / width)
    return loss.astype(data.dtype, copy=False)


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


Cast = amp_cast = cast
ElementWiseSum = add_n

__all__ = defined_in(globals())
