"""Convolutions with many small groups, as sums of slices. The groups are the vectors' lanes."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._ops.windows import slices
from jaxops._ops.windows.slices import Padding, Sizes

_MOST_TERMS = 50
"""In one loop. A larger window is taken a row at a time, so that the program stays short."""


def suits(ins: int, groups: int, outs: int) -> bool:
    return (groups >= 4 and ins * outs <= 16) or ins * outs == 1


def correlate(x: Array, w: Array, strides: Sizes, padding: Padding, dilation: Sizes) -> Array:
    x, w = slices.padded(x.swapaxes(-1, -2), ((0, 0), *padding)), w.swapaxes(-1, -2)
    window, strides, dilation = (1, *w.shape[:-3]), (1, *strides), (1, *dilation)
    places = slices.counts(x.shape, window, strides, dilation)

    def add_terms(x: Array, w: Array) -> Array:
        terms = [
            lax.index_in_dim(values, i, -2) * w[tap][i]
            for tap, values in slices.taps(x, w.shape[:-3], strides, dilation, places)
            for i in range(w.shape[-3])
        ]
        return functools.reduce(jnp.add, terms)

    def in_rows(x: Array, w: Array) -> Array:
        if math.prod(w.shape[:-2]) <= _MOST_TERMS or max(w.shape[:-3]) == 1:
            return add_terms(x, w)
        axis = next(axis for axis, width in enumerate(w.shape) if width > 1)
        size = (places[axis] - 1) * strides[axis] + 1

        def add_row(row: Array, total: Array) -> Array:
            part = lax.dynamic_slice_in_dim(x, row * dilation[axis], size, axis)
            return total + in_rows(part, lax.dynamic_slice_in_dim(w, row, 1, axis))

        return lax.fori_loop(
            0, w.shape[axis], add_row, jnp.zeros((*places, *w.shape[-2:]), x.dtype)
        )

    return slices.apart(in_rows, x, w[None]).swapaxes(-1, -2)


def can_spread(w: Array, spacing: Sizes) -> bool:
    return math.prod(slices.overlaps(w.shape[:-3], spacing)) * w.shape[-3] <= _MOST_TERMS


def spread(x: Array, w: Array, spacing: Sizes, starts: Sizes, shape: Sizes) -> Array:
    """`correlate`, for inputs that are `spacing` apart. The result begins `starts` into the full one."""
    window, steps = w.shape[:-3], slices.overlaps(w.shape[:-3], spacing)
    w = lax.rev(w.swapaxes(-1, -2), range(len(window)))
    w = slices.padded(
        w, [(0, n * step - k) for n, step, k in zip(steps, spacing, window, strict=True)]
    )

    def add_terms(x: Array, w: Array) -> Array:
        def term(step: Sizes, _: Any, x: Array) -> Array:
            block = w[
                tuple(slice(i * n, (i + 1) * n) for i, n in zip(step[1:], spacing, strict=True))
            ]
            block = lax.expand_dims(block, (0, 1, *range(2, 2 + 2 * len(window), 2)))
            terms = [lax.index_in_dim(x, i, -2) * block[..., i, :, :] for i in range(w.shape[-3])]
            return functools.reduce(jnp.add, terms)

        return slices.spread(term, [x], (1, *window), (1, *spacing), (0, *starts), (len(x), *shape))

    return slices.apart(add_terms, x.swapaxes(-1, -2), w).swapaxes(-1, -2)


def kernel_gradient(x: Array, y: Array, window: Sizes, strides: Sizes, dilation: Sizes) -> Array:
    """`x` has its padding."""
    x, y = x.swapaxes(-1, -2)[..., None, :], y.swapaxes(-1, -2)[..., None, :, :]
    places = y.shape[1:-3]

    def reduce_taps(window: Sizes, x: Array, y: Array) -> Array:
        if math.prod(window) > _MOST_TERMS:
            axis = next(axis for axis, width in enumerate(window) if width > 1)
            size = x.shape[1 + axis] - (window[axis] - 1) * dilation[axis]
            row = (*window[:axis], 1, *window[axis + 1 :])

            def one_row(i: Array) -> Array:
                return reduce_taps(
                    row, lax.dynamic_slice_in_dim(x, i * dilation[axis], size, 1 + axis), y
                )

            return lax.map(one_row, np.arange(window[axis], dtype=np.int32)).reshape(
                *window, x.shape[-3], *y.shape[-2:]
            )
        taps = slices.taps(x, (1, *window), (1, *strides), (1, *dilation), (len(x), *places))
        products = tuple(values * y for _, values in taps)
        zeros = (np.zeros((), x.dtype),) * len(products)
        sums = lax.reduce(
            products, zeros, lambda a, b: jax.tree.map(lax.add, a, b), range(1 + len(places))
        )
        return jnp.stack(sums).reshape(*window, *sums[0].shape)

    return slices.apart(functools.partial(reduce_taps, window), x, y).swapaxes(-1, -2)
