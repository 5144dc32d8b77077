"""Convolutions with many small groups, as sums of slices. The groups are the vectors' lanes.

The sums are `unfused`, or whatever makes an operand would be computed again for each tap.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._ops.arrays import unfused
from jaxops._ops.windows import slices
from jaxops._ops.windows.slices import Padding, Sizes

# The kernel's gradient is summed in several copies, which stay in the cache.
_MOST_COPIES = 32
_MOST_ELEMENTS = 1 << 17
_UNROLL = 8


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
        if math.prod(w.shape[:-2]) <= slices.MOST_TAPS or max(w.shape[:-3]) == 1:
            return add_terms(x, w)
        axis = next(axis for axis, width in enumerate(w.shape) if width > 1)
        size = (places[axis] - 1) * strides[axis] + 1

        def add_row(row: Array, total: Array) -> Array:
            part = lax.dynamic_slice_in_dim(x, row * dilation[axis], size, axis)
            return total + in_rows(part, lax.dynamic_slice_in_dim(w, row, 1, axis))

        return lax.fori_loop(0, w.shape[axis], add_row, slices.zeros((*places, *w.shape[-2:]), x))

    return unfused(in_rows, x, w[None]).swapaxes(-1, -2)


def can_spread(w: Array, spacing: Sizes) -> bool:
    return math.prod(slices.overlaps(w.shape[:-3], spacing)) * w.shape[-3] <= slices.MOST_TAPS


def spread(x: Array, w: Array, spacing: Sizes, starts: Sizes, shape: Sizes) -> Array:
    """`correlate`, for inputs `spacing` apart. The result begins `starts` into the full one."""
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

    return unfused(add_terms, x.swapaxes(-1, -2), w).swapaxes(-1, -2)


def kernel_gradient(
    x: Array, y: Array, window: Sizes, strides: Sizes, padding: Padding, dilation: Sizes
) -> Array:
    """A loop over the places, which gathers all of a window's taps at once."""
    x = slices.padded(x, ((0, 0), *padding))
    shape = (*window, x.shape[-1], y.shape[-1], y.shape[-2])
    space = x.shape[:-2]
    corners = _flat_indices(y.shape[:-2], (1, *strides), space)
    offsets = _flat_indices((1, *window), (1, *dilation), space)
    x, y = (a.swapaxes(-1, -2).reshape(math.prod(a.shape[:-2]), -1) for a in (x, y))
    ins, outs, groups = shape[-3:]
    # Wider groups have longer terms, which take longer to compile.
    unroll = min(_UNROLL if ins == outs == 1 else _UNROLL // 2, len(y))
    # XLA fuses a loop of one step badly, so there are two if there can be.
    most = max(1, min(_MOST_COPIES, _MOST_ELEMENTS // math.prod(shape), len(y) // (2 * unroll)))
    copies = max(range(most // 2 + 1, most + 1), key=lambda n: (len(y) % (n * unroll) == 0, n))
    steps, rest = divmod(len(y), copies * unroll)

    def products(start: Any, count: int) -> Array:
        at = lax.dynamic_slice_in_dim(corners, start, count)[:, None] + offsets
        values = x.at[at].get(mode="promise_in_bounds", wrap_negative_indices=False)
        weights = lax.dynamic_slice_in_dim(y, start, count)
        if ins == outs == 1:
            return values * weights[:, None]
        return values.reshape(count, -1, ins, 1, groups) * weights.reshape(-1, 1, 1, outs, groups)

    def add_step(step: Array, total: Array) -> Array:
        terms = [products((step * unroll + i) * copies, copies) for i in range(unroll)]
        return total + functools.reduce(jnp.add, terms)

    zeros = slices.zeros(jax.eval_shape(lambda: products(0, copies)).shape, x)
    total = lax.fori_loop(0, steps, add_step, zeros).sum(0)
    if rest:
        total += products(len(y) - rest, rest).sum(0)
    return total.reshape(shape).swapaxes(-1, -2)


def _flat_indices(counts: Sizes, steps: Sizes, shape: Sizes) -> Array:
    """The row-major indices, in an array of `shape`, of a grid that starts at its corner."""
    terms = [
        lax.broadcasted_iota(np.int32, counts, axis) * (step * math.prod(shape[axis + 1 :]))
        for axis, step in enumerate(steps)
    ]
    return functools.reduce(jnp.add, terms).ravel()
