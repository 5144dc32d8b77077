"""Losses that sum, or average, a function of `input - target`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxops._core.autodiff import differentiable
from jaxops._ops import arrays
from jaxops._ops.arrays import compiled, convert, sum_to


@compiled("size_average")
def abs_criterion(input: ArrayLike, target: ArrayLike, *, size_average: bool = True) -> Array:
    """The mean of `|input - target|`, or without `size_average` the sum. A tie has slope 0."""
    return _criterion("abs_criterion", input, target, size_average, jnp.abs, jnp.sign)


@compiled("size_average")
def mse_criterion(input: ArrayLike, target: ArrayLike, *, size_average: bool = True) -> Array:
    """The mean of `(input - target) ** 2`, or without `size_average` the sum."""
    return _criterion("mse_criterion", input, target, size_average, jnp.square, lambda d: 2 * d)


def smooth_l1_criterion(
    input: ArrayLike, target: ArrayLike, *, size_average: bool = True, beta: ArrayLike = 1.0
) -> Array:
    """The mean, or without `size_average` the sum, of a loss on `d = |input - target|`.

    That is `d**2 / (2 * beta)` below `beta` and `d - beta / 2` from there on, so `beta=0` gives
    `abs_criterion`.
    """
    if isinstance(beta, int | float | np.number) and not beta >= 0:
        raise ValueError(f"smooth_l1_criterion: `beta` is {beta}. Pass a width of at least 0.")
    return _smooth_l1(input, target, size_average, beta)


@compiled("size_average")
def _smooth_l1(input: ArrayLike, target: ArrayLike, size_average: bool, beta: ArrayLike) -> Array:
    name = "smooth_l1_criterion"
    beta = arrays.as_array(name, "beta", beta)
    if beta.ndim:
        raise ValueError(f"{name}: `beta` has shape {beta.shape}. Pass one number.")

    def slope(d: Array, beta: Array) -> Array:
        inside = jnp.clip(d, -beta, beta) / jnp.where(beta > 0, beta, 1)
        return jnp.where(jnp.abs(d) < beta, inside, jnp.sign(d))

    def loss(d: Array, beta: Array) -> Array:
        scale = 0.5 / jnp.where(beta > 0, beta, 1)
        return jnp.where(jnp.abs(d) < beta, d * scale * d, jnp.abs(d) - 0.5 * beta)

    return _criterion(name, input, target, size_average, loss, slope, beta)


def _criterion(
    name: str,
    input: Any,
    target: Any,
    size_average: bool,
    loss: Callable[..., Array],
    slope: Callable[..., Array],
    *beta: Array,
) -> Array:
    input, target = arrays.as_array(name, "input", input), arrays.as_array(name, "target", target)
    if input.shape != target.shape:
        raise ValueError(
            f"{name}: `input` has shape {input.shape} and `target` {target.shape}. Reshape one: "
            "broadcasting would compare the wrong elements."
        )
    dtype = (input if arrays.is_float(input) else arrays.as_float(target)).dtype
    working = np.float64 if dtype.itemsize == 8 else np.float32
    inputs = [input if arrays.is_float(input) else convert(input, working)]
    inputs += [convert(x, working) for x in (target, *beta)]
    types = [jax.typeof(x) for x in inputs]
    count = input.size if size_average else 1

    def averaged(total: Array) -> Array:
        # The count may be symbolic, and then it is an array only inside each pass.
        return total / jnp.maximum(jnp.asarray(count, working), 1)

    def value(input: Array, target: Array, *beta: Array) -> Array:
        return convert(averaged(jnp.sum(loss(arrays.widen(input) - target, *beta))), dtype)

    def save(needs: Sequence[bool], _: Array, input: Array, target: Array, *beta: Array) -> Array:
        return slope(arrays.widen(input) - target, *beta)

    def backward(slopes: Array, grad: Array) -> list[Array]:
        scaled = averaged(arrays.widen(grad)) * slopes
        gradients = [scaled, -scaled, *[-0.5 * scaled * slopes for _ in beta]]
        return list(map(sum_to, gradients, types))

    return differentiable(value, save, backward)(*inputs)
