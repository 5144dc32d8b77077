"""Losses that sum, or average, a function of `input - target`."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from numpy.lib.array_utils import normalize_axis_tuple

from jaxops._core.autodiff import differentiable
from jaxops._ops import arrays
from jaxops._ops.arrays import convert, sum_to
from jaxops._ops.elementary import sign

Axis = int | Sequence[int] | None


def abs_criterion(
    input: ArrayLike,
    target: ArrayLike,
    *,
    size_average: bool = True,
    axis: Axis = None,
    where: ArrayLike | None = None,
) -> Array:
    """The mean of `|input - target|`, with the options of `mse_criterion`. A tie has slope 0."""
    return _criterion(_ABS, size_average, _static(axis), input, target, where)


def mse_criterion(
    input: ArrayLike,
    target: ArrayLike,
    *,
    size_average: bool = True,
    axis: Axis = None,
    where: ArrayLike | None = None,
) -> Array:
    """The mean of `(input - target) ** 2`. The mean of no elements is 0.

    Args:
        input: The prediction.
        target: An array of the same shape.
        size_average: False gives the sum instead.
        axis: The axis or axes to reduce; by default, all. `()` gives each element's loss.
        where: Booleans that broadcast to `input`, true for the elements that count. The others add
            nothing to the value or the gradients, even if they are NaN.
    """
    return _criterion(_MSE, size_average, _static(axis), input, target, where)


def smooth_l1_criterion(
    input: ArrayLike,
    target: ArrayLike,
    *,
    size_average: bool = True,
    beta: ArrayLike = 1.0,
    axis: Axis = None,
    where: ArrayLike | None = None,
) -> Array:
    """The mean of a loss on `d = |input - target|`, with the options of `mse_criterion`.

    That is `d**2 / (2 * beta)` below `beta` and `d - beta / 2` from there on, so `beta=0` gives
    `abs_criterion`.
    """
    if isinstance(beta, int | float | np.number) and not beta >= 0:
        raise ValueError(f"smooth_l1_criterion: `beta` is {beta}. Pass a width of at least 0.")
    return _criterion(_SMOOTH_L1, size_average, _static(axis), input, target, where, beta)


def _smooth_l1(d: Array, beta: Array) -> Array:
    scale = 0.5 / jnp.where(beta > 0, beta, 1)
    return jnp.where(jnp.abs(d) < beta, d * scale * d, jnp.abs(d) - 0.5 * beta)


def _smooth_l1_slope(d: Array, beta: Array) -> Array:
    inside = jnp.clip(d, -beta, beta) / jnp.where(beta > 0, beta, 1)
    return jnp.where(jnp.abs(d) < beta, inside, sign(d))


class _Loss(NamedTuple):
    """A loss and its slope, as functions of the difference. Both are 0 at 0."""

    name: str
    value: Callable[..., Array]
    slope: Callable[..., Array]


_ABS = _Loss("abs_criterion", jnp.abs, sign)
_MSE = _Loss("mse_criterion", jnp.square, lambda d: 2 * d)
_SMOOTH_L1 = _Loss("smooth_l1_criterion", _smooth_l1, _smooth_l1_slope)


def _static(axis: Any) -> tuple[int, ...] | None:
    """`axis` in a form that `jax.jit` can hash."""
    if axis is None:
        return None
    try:
        return tuple(map(operator.index, axis if np.iterable(axis) else [axis]))
    except TypeError:
        raise TypeError(
            f"a criterion's `axis` is {axis!r}. Pass an integer, a tuple of them or None; "
            "under jit, as a static argument."
        ) from None


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _criterion(
    loss: _Loss,
    size_average: bool,
    axis: tuple[int, ...] | None,
    input: Any,
    target: Any,
    where: Any,
    *beta: Any,
) -> Array:
    inputs, dtype = _operands(loss.name, input, target, *beta)
    axes, mask = _axes(loss.name, axis, inputs[0]), _mask(loss.name, where, inputs[0])
    shape, working = inputs[0].shape, inputs[1].dtype
    types = [jax.typeof(x) for x in inputs]

    def unpack(input: Array, target: Array, *rest: Array) -> tuple[list[Array], Array | None]:
        """The loss's arguments, with masked differences as 0, and the mask."""
        mask = None if where is None else rest[-1]
        return [_masked(arrays.widen(input) - target, mask), *rest[: len(beta)]], mask

    def averaged(total: Array, mask: Array | None) -> Array:
        """`total`, which has the axes of `input` unless it is one number, over its count."""
        if not size_average:
            return total
        # A size may be symbolic, and then it is an array only inside each pass.
        return total / jnp.maximum(_count(shape, axes, mask, working, keepdims=total.ndim > 0), 1)

    def value(*operands: Array) -> Array:
        arguments, mask = unpack(*operands)
        total = jnp.sum(loss.value(*arguments), axes, keepdims=axis is not None)
        mean = convert(averaged(total, mask), dtype)
        return mean if axis is None else lax.squeeze(mean, axes)

    def save(needs: Sequence[bool], _: Array, *operands: Array) -> tuple[Array, Array | None]:
        arguments, mask = unpack(*operands)
        return loss.slope(*arguments), mask

    def backward(saved: tuple[Array, Array | None], grad: Array) -> list[Array | None]:
        slopes, mask = saved
        grad = arrays.widen(grad if axis is None else lax.expand_dims(grad, axes))
        scaled = _masked(averaged(grad, mask), mask) * slopes
        gradients = [scaled, -scaled, *[-0.5 * scaled * slopes for _ in beta]]
        return [*map(sum_to, gradients, types), *([] if mask is None else [None])]

    return differentiable(value, save, backward)(*inputs, *([] if mask is None else [mask]))


def _operands(name: str, input: Any, target: Any, *beta: Any) -> tuple[list[Array], np.dtype]:
    """The arguments, all in the working dtype but a floating `input`, and the result's dtype."""
    input, target = arrays.as_array(name, "input", input), arrays.as_array(name, "target", target)
    if input.shape != target.shape:
        raise ValueError(
            f"{name}: `input` has shape {input.shape} and `target` {target.shape}. Reshape one: "
            "broadcasting would compare the wrong elements."
        )
    widths = [arrays.as_array(name, "beta", width) for width in beta]
    if any(width.ndim for width in widths):
        raise ValueError(f"{name}: `beta` has shape {widths[0].shape}. Pass one number.")
    dtype = (input if arrays.is_float(input) else arrays.as_float(target)).dtype
    working = np.float64 if dtype.itemsize == 8 else np.float32
    first = input if arrays.is_float(input) else convert(input, working)
    return [first, *(convert(x, working) for x in (target, *widths))], dtype


def _axes(name: str, axis: tuple[int, ...] | None, input: Array) -> tuple[int, ...]:
    try:
        return normalize_axis_tuple(range(input.ndim) if axis is None else axis, input.ndim)
    except ValueError:
        raise ValueError(
            f"{name}: `axis` is {axis}, but `input` has shape {input.shape}. "
            "Name only its axes, each at most once."
        ) from None


def _mask(name: str, where: Any, input: Array) -> Array | None:
    if where is None:
        return None
    mask = arrays.as_array(name, "where", where)
    if mask.dtype != bool:
        raise TypeError(
            f"{name}: `where` has dtype {mask.dtype}. Pass booleans, such as `mask != 0`. "
            "For weights, multiply the losses that `axis=()` gives."
        )
    mask = arrays.broadcast_argument(name, "where", mask, input)
    return mask if mask.ndim else lax.expand_dims(mask, range(input.ndim))


def _masked(x: Array, mask: Array | None) -> Array:
    return x if mask is None else jnp.where(mask, x, 0)


def _count(
    shape: tuple[int, ...], axes: tuple[int, ...], mask: Array | None, dtype: Any, keepdims: bool
) -> Array:
    """How many elements each mean is of."""
    if mask is None:
        return jnp.asarray(math.prod(shape[axis] for axis in axes), dtype)
    repeats = math.prod(shape[axis] for axis in axes if mask.shape[axis] == 1)
    return jnp.sum(mask, axes, keepdims=keepdims).astype(dtype) * jnp.asarray(repeats, dtype)
