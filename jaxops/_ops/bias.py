"""Adding and multiplying by a learnable array or a constant."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxops._core.autodiff import differentiable
from jaxops._ops import arrays
from jaxops._ops.arrays import compiled, convert, sum_to, widen


@compiled("axis")
def add(x: ArrayLike, bias: ArrayLike, *, axis: int | None = None) -> Array:
    """`x + bias`, with the shape of `x` and, for a floating `x`, its dtype. Saves nothing.

    `bias` broadcasts to `x`, or is one sample of the batch flattened. With `axis`, it is a vector
    along that axis. In half precision its gradient is summed in float32.
    """
    return _add(*_operands("add", x, "bias", bias, axis))


@compiled("axis")
def mul(x: ArrayLike, weight: ArrayLike, *, axis: int | None = None) -> Array:
    """`x * weight`, with `weight` placed as `add` places its bias.

    Saves `x` only where `weight` is being differentiated.
    """
    return _mul(*_operands("mul", x, "weight", weight, axis))


@compiled(inline=True)  # Then an eager gradient is the cotangent itself, not a copy.
def add_constant(x: ArrayLike, constant: ArrayLike) -> Array:
    """`x + constant`, for one number, which may be traced."""
    return _add(*_operands("add_constant", x, "constant", _single("add_constant", constant), None))


@compiled()
def mul_constant(x: ArrayLike, constant: ArrayLike) -> Array:
    """`x * constant`, for one number, which may be traced."""
    return _mul(*_operands("mul_constant", x, "constant", _single("mul_constant", constant), None))


def _single(op: str, constant: Any) -> Array:
    constant = arrays.as_array(op, "constant", constant, real=False)
    if constant.ndim:
        raise ValueError(
            f"{op}: `constant` has shape {constant.shape}. Pass one number, or use "
            f"`{op.removesuffix('_constant')}` for an array."
        )
    return constant


def _operands(op: str, x: Any, name: str, y: Any, axis: int | None) -> tuple[Array, Array]:
    """`x` in the result's dtype, and `y` placed against it in the working one."""
    x, y = arrays.as_array(op, "x", x, real=False), arrays.as_array(op, name, y, real=False)
    if axis is not None:
        y = arrays.along_axis(op, name, y, x, axis)
    else:
        if x.ndim > 2 and y.shape == (math.prod(x.shape[1:]),):
            y = y.reshape(x.shape[1:])
        remedy = "Pass an array that does, or one flattened sample, or a vector and its `axis`."
        y = arrays.broadcast_argument(op, name, y, x, remedy)
    if not arrays.is_float(x) or (jnp.iscomplexobj(y) and not jnp.iscomplexobj(x)):
        with jax.numpy_dtype_promotion("standard"):
            x = convert(x, jnp.result_type(x, y))
    return x, convert(y, arrays.working_dtype(x))


def _add(x: Array, bias: Array) -> Array:
    if not arrays.is_float(x):
        return x + bias
    x_type, bias_type = jax.typeof(x), jax.typeof(bias)

    def backward(_: None, grad: Array) -> tuple[Array, Array]:
        return sum_to(grad, x_type), sum_to(widen(grad), bias_type)

    def value(x: Array, bias: Array) -> Array:
        return convert(widen(x) + bias, x.dtype)

    return differentiable(value, lambda *_: None, backward, shifts_first=True)(x, bias)


def _mul(x: Array, weight: Array) -> Array:
    if not arrays.is_float(x):
        return x * weight
    types = jax.typeof(x), jax.typeof(weight)

    def value(x: Array, weight: Array) -> Array:
        return convert(widen(x) * weight, x.dtype)

    def save(needs: Sequence[bool], _: Array, x: Array, weight: Array) -> Any:
        return weight if needs[0] else None, x if needs[1] else None

    def backward(factors: Any, grad: Array) -> list[Array | None]:
        return [
            None if factor is None else sum_to(widen(grad) * widen(factor), like)
            for factor, like in zip(factors, types, strict=True)
        ]

    return differentiable(value, save, backward)(x, weight)
