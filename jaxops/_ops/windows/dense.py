"""Convolutions with few or large groups, in the form that XLA has a CPU library for."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxops._ops.windows import slices
from jaxops._ops.windows.slices import Padding, Sizes


def _each_group(fn: Callable[[Array, Array], Array], a: Array, b: Array) -> Array:
    if a.shape[-2] == 1:
        return fn(a[..., 0, :], b[..., 0, :])[..., None, :]
    groups = jnp.moveaxis(a, -2, 0), jnp.moveaxis(b, -2, 0)
    return jnp.moveaxis(lax.map(lambda pair: fn(*pair), groups), 0, -2)


def _library(x: Array, w: Array, strides: Sizes, padding: Padding, dilation: Sizes) -> Array:
    """In a loop, XLA would fold transposes into a convolution, and then have no library for it."""
    if min(map(min, padding)) < 0:
        x, padding = slices.padded(x, ((0, 0), *padding)), ((0, 0),) * len(padding)
    space = "HW"[: len(padding)]
    layout = f"N{space}C", f"{space}IO", f"N{space}C"
    # The extra axis lets a transpose before the barrier be one copy, not two.
    x, w = lax.optimization_barrier((x[None], w[None]))
    return lax.conv_general_dilated(x[0], w[0], strides, padding, None, dilation, layout)


def _as_channels(
    x: Array, window: Sizes, strides: Sizes, padding: Padding, dilation: Sizes
) -> Array:
    """The taps of a window on the first spatial axes, side by side as channels (im2col)."""
    x = slices.padded(x, ((0, 0), *padding))
    steps = (1, *window), (1, *strides), (1, *dilation)
    taps = slices.taps(x, *steps, slices.counts(x.shape, *steps))
    return jnp.concatenate([values for _, values in taps], -1)


def _correlate(x: Array, w: Array, strides: Sizes, padding: Padding, dilation: Sizes) -> Array:
    window, ins = w.shape[:-2], w.shape[-2]
    if math.prod(window) == 1:
        x = _as_channels(x, window, strides, padding, dilation)
        return (x.reshape(-1, ins) @ w.reshape(ins, -1)).reshape(*x.shape[:-1], -1)
    if len(window) < 3:
        return _library(x, w, strides, padding, dilation)
    # The first axis's taps join the channels, and its places join the batch.
    x = _as_channels(x, window[:1], strides[:1], padding[:1], dilation[:1])
    w = jnp.moveaxis(w, 0, -3).reshape(*window[1:], -1, w.shape[-1])
    y = _library(x.reshape(-1, *x.shape[2:]), w, strides[1:], padding[1:], dilation[1:])
    return y.reshape(*x.shape[:2], *y.shape[1:])


def correlate(x: Array, w: Array, strides: Sizes, padding: Padding, dilation: Sizes) -> Array:
    return _each_group(lambda x, w: _correlate(x, w, strides, padding, dilation), x, w)


def _kernel_gradient(
    x: Array, y: Array, window: Sizes, strides: Sizes, padding: Padding, dilation: Sizes
) -> Array:
    ins, outs = x.shape[-1], y.shape[-1]
    if math.prod(window) == 1:
        x = _as_channels(x, window, strides, padding, dilation).reshape(-1, ins)
        y = y.reshape(-1, outs)
        # The library wants its left operand by rows, so the narrower one is transposed.
        w = x.T @ y if ins <= outs else (lax.optimization_barrier(y.T) @ x).T
        return w.reshape(*window, ins, outs)
    if len(window) == 3:
        x = _as_channels(x, window[:1], strides[:1], padding[:1], dilation[:1])
        x, y = (a.reshape(-1, *a.shape[2:]) for a in (x, y))
        w = _kernel_gradient(x, y, window[1:], strides[1:], padding[1:], dilation[1:])
        return jnp.moveaxis(w.reshape(*window[1:], window[0], ins, outs), 2, 0)
    # A convolution with the batch for its input channels.
    axes = zip(x.shape[1:], y.shape[1:], window, strides, padding, dilation, strict=False)
    padding = tuple(
        (low, (places - 1) * stride + (width - 1) * gap + 1 - size - low)
        for size, places, width, stride, (low, _), gap in axes
    )
    w = _library(x.swapaxes(0, -1), jnp.moveaxis(y, 0, -2), dilation, padding, strides)
    return jnp.moveaxis(w, 0, -2)


def kernel_gradient(
    x: Array, y: Array, window: Sizes, strides: Sizes, padding: Padding, dilation: Sizes
) -> Array:
    return _each_group(
        lambda x, y: _kernel_gradient(x, y, window, strides, padding, dilation), x, y
    )
