"""Sliding a window as a sum of shifted slices, which XLA's CPU backend runs as one plain loop."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.primitive import vary_alike

Sizes = tuple[int, ...]
Padding = tuple[tuple[int, int], ...]

MOST_TAPS = 50
"""In one loop. A larger window is taken a row at a time, so that the program stays short."""


def zeros(shape: Sizes, like: Array) -> Array:
    """To start a loop's sum. In a `shard_map` it must vary over the same axes as the terms."""
    return vary_alike([jnp.zeros(shape, like.dtype), like])[0]


def padded(x: Array, padding: Sequence[tuple[int, int]], fill: float = 0) -> Array:
    """`x`, with its leading axes padded, or cropped where the padding is negative."""
    if not any(map(any, padding)):
        return x
    config = [(*pair, 0) for pair in padding] + [(0, 0, 0)] * (x.ndim - len(padding))
    return lax.pad(x, np.array(fill, x.dtype), config)


def counts(shape: Sizes, window: Sizes, strides: Sizes, dilation: Sizes) -> Sizes:
    """How many places a window has along each axis."""
    axes = zip(shape, window, strides, dilation, strict=False)
    return tuple((size - (width - 1) * gap - 1) // stride + 1 for size, width, stride, gap in axes)


def taps(
    x: Array, window: Sizes, strides: Sizes, dilation: Sizes, places: Sizes
) -> Iterator[tuple[Sizes, Array]]:
    """For each tap of a window on the leading axes, its index and what it reads at every place."""
    rest = x.shape[len(window) :]
    for tap in np.ndindex(window):
        start = [i * gap for i, gap in zip(tap, dilation, strict=True)]
        end = [
            s + (n - 1) * stride + 1 for s, n, stride in zip(start, places, strides, strict=True)
        ]
        yield (
            tap,
            lax.slice(x, [*start, *[0] * len(rest)], [*end, *rest], [*strides, *[1] * len(rest)]),
        )


def overlaps(window: Sizes, strides: Sizes) -> Sizes:
    """How many windows, at most, cover one element along each axis."""
    return tuple(-(-width // stride) for width, stride in zip(window, strides, strict=True))


def spread(
    term: Callable[..., Array],
    arrays: Sequence[Array],
    window: Sizes,
    strides: Sizes,
    starts: Sizes,
    shape: Sizes,
) -> Array:
    """The transpose of sliding a window: each element sums a term for each window that covers it.

    Each leading axis is seen as two, `(size // stride, stride)`, along which the covering windows
    and the tap vary separately. `term(step, tap, *arrays)` gets each array's entry for the window
    `step` places back, and that window's tap, counted in row-major order. The first window begins
    `starts` before the result, whose leading axes have `shape`.
    """
    rank, steps = len(window), overlaps(window, strides)
    axes = list(zip(starts, shape, strides, steps, arrays[0].shape, strict=False))
    firsts = [start // stride for start, _, stride, *_ in axes]
    rows = [-(-(start + size) // stride) - start // stride for start, size, stride, *_ in axes]
    padding = [
        (count - 1 - first, first + row - places)
        for (*_, count, places), first, row in zip(axes, firsts, rows, strict=True)
    ]
    ones, within = (1,) * rank, range(1, 2 * rank, 2)
    shifted = [taps(padded(x, padding), steps, ones, ones, tuple(rows)) for x in arrays]
    terms = []
    for group in zip(*shifted, strict=True):
        step = tuple(count - 1 - i for count, i in zip(steps, group[0][0], strict=True))
        operands = [lax.expand_dims(x, within) for _, x in group]
        tap, exists = _taps_at(step, window, strides, operands[0].ndim)
        value = term(step, tap, *operands)
        terms.append(value if exists is None else jnp.where(exists, value, 0))
    total, rest = functools.reduce(jnp.add, terms), terms[0].shape[2 * rank :]
    split = itertools.chain.from_iterable(zip(rows, strides, strict=True))
    whole = [row * stride for row, stride in zip(rows, strides, strict=True)]
    total = jnp.broadcast_to(total, (*split, *rest)).reshape(*whole, *rest)
    return lax.slice(
        total,
        [*(start % stride for start, _, stride, *_ in axes), *[0] * len(rest)],
        [*(start % stride + size for start, size, stride, *_ in axes), *rest],
    )


def _taps_at(step: Sizes, window: Sizes, strides: Sizes, ndim: int) -> tuple[Any, Any]:
    """The tap for each place within a stride, and whether the window has it: `None` if always."""
    shape = [*itertools.chain.from_iterable((1, stride) for stride in strides)]
    shape += [1] * (ndim - len(shape))
    tap: Any = np.int32(0)
    exists = None
    for axis, (back, width, stride) in enumerate(zip(step, window, strides, strict=True)):
        index = back * stride + lax.broadcasted_iota(np.int32, shape, 2 * axis + 1)
        tap = tap + index * math.prod(window[axis + 1 :])
        if (back + 1) * stride > width:
            exists = index < width if exists is None else exists & (index < width)
    return tap, exists
