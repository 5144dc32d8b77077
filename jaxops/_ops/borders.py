"""Borders that repeat the array: making them, and folding their gradient back."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._ops.pad_arguments import Widths


def extend(x: Array, widths: Widths, mode: str) -> Array:
    return jnp.pad(x, widths, mode) if widths else x


def fold(grad: Array, widths: Widths, mode: str) -> Array:
    shape = [n - sum(w) for n, w in zip(grad.shape, widths, strict=True)]
    return jax.vjp(lambda x: extend(x, widths, mode), jnp.zeros(shape, grad.dtype))[1](grad)[0]
