"""Borders as XLA's CPU backend runs them fastest: close to one copy in each direction.

It compiles a loop over the last axis at copy speed when each element is a clamped read, or a select
on its index. A mirrored read, or a concatenation along several axes, is several times slower.

Both passes are `unfused`. Else pads of one shape would share their indices and store them, a
stencil would repeat the gather for each neighbour, and a fold its input's making for each read.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._ops.arrays import convert, unfused, widen
from jaxops._ops.padding import portable
from jaxops._ops.padding.arguments import Widths
from jaxops._ops.padding.strips import Strip, span, strips

_SMALL = 1 << 16
_IN_CACHE = 1 << 21
"""Up to this many elements, a second copy of each row costs less than selects or long gathers."""
_LONGEST_GATHER = 128
"""A longer row is copied faster than it is read by clamped indices."""
_MAX_SELECTS = 8
"""Each select costs every element of the row, so past this many another way is quicker."""
_MAX_READS = 27
"""The same, where selects on several axes multiply."""
_MAX_AXES = 3
"""The program that folds strips in place triples in length with each padded axis."""
_SHORT_ROW, _LONG_ROW = 8, 1024
"""A shorter row does not fill a vector. A longer one has too few ends to check each element for."""


def suits(*avals: Any) -> bool:
    """Whether arrays can be indexed in int32, and are large enough to repay the longer program."""
    sizes = [size for aval in avals for size in aval.shape]
    is_indexable = all(type(size) is int and 0 < size < 2**30 for size in sizes)
    return is_indexable and max(aval.size for aval in avals) > _SMALL


def extend(x: Array, widths: Widths, mode: str) -> Array:
    shape = [size + sum(width) for size, width in zip(x.shape, widths, strict=True)]
    borders = [strips(mode, axis, size, widths[axis]) for axis, size in enumerate(x.shape)]
    if not _suits_gather(shape, borders):
        return portable.extend(x, widths, mode)

    def gather(x: Array) -> Array:
        # XLA would widen each bfloat16 that it moves, and round it again.
        bits = x.view(np.uint16) if x.dtype == jnp.bfloat16 else x
        return _gather(bits, widths, mode, shape, borders[-1]).view(x.dtype)

    return unfused(gather, x)


def _gather(x: Array, widths: Widths, mode: str, shape: list[int], ends: list[Strip]) -> Array:
    """One gather with an index for every axis. With fewer, XLA would transpose its result."""

    def read(source: Array, last: tuple[int, int]) -> Array:
        """`source`, extended as `x` is on the leading axes, and by its edge on the last."""
        sizes = [*shape[:-1], source.shape[-1] + sum(last)]
        iotas = [lax.broadcasted_iota(np.int32, sizes, axis) for axis in range(x.ndim)]
        modes = [*[mode] * (x.ndim - 1), "edge"]
        at = source.at[tuple(map(_source_index, iotas, source.shape, (*widths[:-1], last), modes))]
        return at.get(mode="promise_in_bounds", wrap_negative_indices=False)

    y, index = read(x, widths[-1]), lax.broadcasted_iota(np.int32, shape, x.ndim - 1)
    for strip in ends:
        for position in () if strip.is_edge else range(*strip.place(0)):
            source = strip.source_of(position)
            column = read(span(x, x.ndim - 1, source, source + 1), (0, 0))
            y = jnp.where(index == position + widths[-1][0], column, y)
    return y


def _suits_gather(shape: list[int], borders: list[list[Strip]]) -> bool:
    everywhere, row = [strip for border in borders for strip in border], shape[-1]
    # A concatenation along one axis is a plain copy of rows.
    if sum(map(bool, borders)) == 1 or any(strip.is_wide for strip in everywhere):
        return False
    selects = sum(strip.width for strip in borders[-1] if not strip.is_edge)
    if math.prod(shape) <= _IN_CACHE:
        return not selects and row >= _SHORT_ROW and (row <= _LONGEST_GATHER or not borders[-1])
    if row < _SHORT_ROW and everywhere[0].mode in ("symmetric", "wrap"):
        return False  # Their longer index arithmetic would be paid every few elements.
    return selects <= _MAX_SELECTS


def _source_index(iota: Array, size: int, width: tuple[int, int], mode: str) -> Array:
    """What each place along an axis repeats. Written with selects, XLA would store it first."""
    if not any(width):
        return iota
    position = iota - width[0]
    nearest = jnp.clip(position, 0, size - 1)
    if mode == "edge" or size == 1:
        return nearest
    if mode == "reflect":
        return 2 * nearest - position
    side = jnp.clip(position - nearest, -1, 1)
    return position - size * side if mode == "wrap" else 2 * nearest - position + side


def fold(grad: Array, widths: Widths, mode: str) -> Array:
    if sum(map(any, widths)) > _MAX_AXES:
        return portable.fold(grad, widths, mode)
    return unfused(lambda grad: convert(_fold(grad, widths, mode), grad.dtype), grad)


def _fold(grad: Array, widths: Widths, mode: str) -> Array:
    """One pass folds the axes that suit selects. The other axes' strips are then added in place."""
    count = _axes_in_place(grad, widths, mode)
    total = widen(_crop(grad, widths[:count]))
    for axis in range(count, grad.ndim):
        total = _fold_by_select(total, axis, widths[axis], mode)
    for axis, width in enumerate(widths[:count]):
        later = ((0, 0),) * (axis + 1) + widths[axis + 1 :]
        for strip in strips(mode, axis, total.shape[axis], width):
            folded = strip.fold(span(_crop(grad, widths[:axis]), axis, *strip.place(width[0])))
            total = _add_at(total, _fold(folded, later, mode), axis, strip.source[0])
    return total


def _axes_in_place(grad: Array, widths: Widths, mode: str) -> int:
    """How many leading axes do not suit selects: none, all but the last, or all."""

    def is_narrow(axis: int) -> bool:
        size = grad.shape[axis] - sum(widths[axis])
        border = strips(mode, axis, size, widths[axis])
        return sum(widths[axis]) <= _MAX_SELECTS and not any(strip.is_wide for strip in border)

    row = grad.shape[-1]
    if any(widths[-1]) and (row > _LONG_ROW or not is_narrow(grad.ndim - 1)):
        return grad.ndim
    reads = math.prod(1 + sum(width) for width in widths)
    if reads <= _MAX_READS and row >= _SHORT_ROW and all(map(is_narrow, range(grad.ndim))):
        return 0
    return grad.ndim - 1


def _crop(grad: Array, widths: Widths) -> Array:
    """Drop the borders of the leading axes that `widths` covers."""
    for axis, (before, after) in enumerate(widths):
        grad = span(grad, axis, before, grad.shape[axis] - after)
    return grad


def _fold_by_select(grad: Array, axis: int, width: tuple[int, int], mode: str) -> Array:
    size = grad.shape[axis] - sum(width)
    total = span(grad, axis, width[0], width[0] + size)
    index = lax.broadcasted_iota(np.int32, total.shape, axis)
    for strip in strips(mode, axis, size, width):
        values = span(grad, axis, *strip.place(width[0]))
        if strip.is_edge:
            layers = {strip.source[0]: strip.fold(values)}
        else:
            places = enumerate(range(*strip.place(0)))
            layers = {strip.source_of(p): span(values, axis, i, i + 1) for i, p in places}
        for target, layer in layers.items():
            total = lax.select(index == target, total + layer, total)
    return total


def _add_at(total: Array, update: Array, axis: int, start: int) -> Array:
    count = update.shape[axis]
    if axis == total.ndim - 1:  # An update that is reversed along this axis is not done in place.
        at = total.at[..., start + lax.iota(np.int32, count)]
        return at.add(update, mode="promise_in_bounds", unique_indices=True)
    # Fused into the update, the read of `total` would stop it from being in place.
    update = lax.optimization_barrier(update + span(total, axis, start, start + count))
    return lax.dynamic_update_slice_in_dim(total, update, start, axis)
