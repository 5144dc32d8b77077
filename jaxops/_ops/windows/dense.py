"""Convolutions with few or large groups, in the one form that XLA's CPU backend has a library for."""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._ops.windows import slices
from jaxops._ops.windows.slices import Padding, Sizes


def _each_group(fn: Callable[[Array, Array], Array], a: Array, b: Array) -> Array:
    if a.shape[-2] == 1:
        return fn(a[..., 0, :], b[..., 0, :])[..., None, :]
    groups = jnp.moveaxis(a, -2, 0), jnp.moveaxis(b, -2, 0)
    return jnp.moveaxis(lax.map(lambda pair: fn(*pair), groups), 0, -2)


def _library(x: Array, w: Array, strides: Sizes, padding: Padding, dilation: Sizes) -> Array:
    """In a loop, XLA would fold transposes into the convolution, and then have no library for it."""
    if x.ndim == 3:
        return _library(x[:, None], w[None], (1, *strides), ((0, 0), *padding), (1, *dilation))[
            :, 0
        ]
    if x.ndim == 5:
        return _depth_as_channels(x, w, strides, padding, dilation)
    if min(map(min, padding)) < 0:
        x, padding = slices.padded(x, ((0, 0), *padding)), ((0, 0), (0, 0))
    x, w = lax.optimization_barrier((x, w))
    y = lax.conv_general_dilated(x, w, strides, padding, None, dilation, ("NHWC", "HWIO", "NHWC"))
    return lax.optimization_barrier(y)


def _depth_as_channels(
    x: Array, w: Array, strides: Sizes, padding: Padding, dilation: Sizes
) -> Array:
    x, window = slices.padded(x, ((0, 0), padding[0])), (1, len(w))
    steps = (1, strides[0]), (1, dilation[0])
    places = slices.counts(x.shape, window, *steps)
    planes = jnp.concatenate([values for _, values in slices.taps(x, window, *steps, places)], -1)
    w = jnp.moveaxis(w, 0, 2).reshape(*w.shape[1:3], -1, w.shape[-1])
    y = _library(planes.reshape(-1, *planes.shape[2:]), w, strides[1:], padding[1:], dilation[1:])
    return y.reshape(*places, *y.shape[1:])


def correlate(x: Array, w: Array, strides: Sizes, padding: Padding, dilation: Sizes) -> Array:
    def one_group(x: Array, w: Array) -> Array:
        if math.prod(w.shape[:-2]) > 1:
            return _library(x, w, strides, padding, dilation)
        x = slices.padded(x, ((0, 0), *padding))
        x = lax.slice(x, [0] * x.ndim, x.shape, (1, *strides, 1))
        return (x.reshape(-1, x.shape[-1]) @ w.reshape(w.shape[-2:])).reshape(*x.shape[:-1], -1)

    return _each_group(one_group, x, w)


def kernel_gradient(x: Array, y: Array, window: Sizes, strides: Sizes, dilation: Sizes) -> Array:
    """`x` has its padding."""
    places = y.shape[1:-2]

    def one_group(x: Array, y: Array) -> Array:
        y = y.reshape(-1, y.shape[-1])
        sizes = [(n - 1) * stride + 1 for n, stride in zip(places, strides, strict=True)]

        def one_tap(start: Array) -> Array:
            part = lax.dynamic_slice(x, list(start), (len(x), *sizes, x.shape[-1]))
            part = lax.slice(part, [0] * x.ndim, part.shape, (1, *strides, 1))
            return part.reshape(-1, x.shape[-1]).T @ y

        starts = np.array(
            [(0, *np.multiply(tap, dilation), 0) for tap in np.ndindex(window)], np.int32
        )
        products = one_tap(starts[0]) if len(starts) == 1 else lax.map(one_tap, starts)
        return products.reshape(*window, x.shape[-1], y.shape[-1])

    return _each_group(one_group, x, y)
