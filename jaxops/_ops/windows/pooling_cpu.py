"""Pooling as XLA's CPU backend runs it fastest.

Each loop is `unfused`, or whatever makes its operand would be computed again for each tap.
"""

import functools
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._ops.arrays import unfused
from jaxops._ops.windows import slices
from jaxops._ops.windows.slices import Padding, Sizes

_SMALL = 1 << 10
_LARGEST_WINDOW = 27
"""Each tap lengthens the program, so a larger window is pooled along one axis at a time."""


class Window(NamedTuple):
    """It has an entry for every axis, as for `lax.reduce_window`."""

    sizes: Sizes
    strides: Sizes
    padding: Padding

    def trimmed(self) -> "Window":
        """Without the trailing axes along which it does nothing."""
        entries = list(zip(*self, strict=True))
        while len(entries) > 1 and entries[-1] == (1, 1, (0, 0)):
            entries.pop()
        return Window(*zip(*entries, strict=True))

    def parted(self) -> "tuple[Window, Window] | None":
        """For a large one, windows to apply in turn: all but its first axis, and then that."""
        if math.prod(self.sizes) <= _LARGEST_WINDOW:
            return None
        first = next(axis for axis, size in enumerate(self.sizes) if size > 1)
        entries, idle = list(zip(*self, strict=True)), (1, 1, (0, 0))
        inner = [idle if axis == first else entry for axis, entry in enumerate(entries)]
        outer = [entry if axis == first else idle for axis, entry in enumerate(entries)]
        return Window(*zip(*inner, strict=True)), Window(*zip(*outer, strict=True))


def suits(x: Any, y: Any, window: Window) -> bool:
    is_known = all(type(size) is int and size > 0 for size in (*x.shape, *y.shape))
    return is_known and x.size > _SMALL and max(window.sizes) <= _LARGEST_WINDOW


def fuses(window: Window) -> bool:
    """Whether XLA's own maximum is better: it joins the convolution before it."""
    return window.sizes == window.strides


def _taps(x: Array, window: Window, fill: float) -> list[Array]:
    sizes, strides, padding = window.trimmed()
    x, ones = slices.padded(x, padding, fill), (1,) * len(sizes)
    places = slices.counts(x.shape, sizes, strides, ones)
    return [tap for _, tap in slices.taps(x, sizes, strides, ones, places)]


def _spread(term: Any, arrays: list[Array], window: Window, shape: Sizes) -> Array:
    sizes, strides, padding = window.trimmed()
    starts = tuple(low for low, _ in padding)
    return slices.spread(term, arrays, sizes, strides, starts, shape[: len(sizes)])


def maximum(x: Array, window: Window) -> Array:
    if parts := window.parted():
        return maximum(maximum(x, parts[0]), parts[1])
    return unfused(lambda x: functools.reduce(jnp.maximum, _taps(x, window, -np.inf)), x)


def total(x: Array, window: Window) -> Array:
    if parts := window.parted():
        return total(total(x, parts[0]), parts[1])
    return unfused(lambda x: functools.reduce(jnp.add, _taps(x, window, 0)), x)


def total_transposed(y: Array, window: Window, shape: Sizes) -> Array:
    if parts := window.parted():
        between = [
            n if k == 1 else m for n, m, k in zip(y.shape, shape, parts[1].sizes, strict=True)
        ]
        return total_transposed(total_transposed(y, parts[1], tuple(between)), parts[0], shape)
    return unfused(lambda y: _spread(lambda _, __, y: y, [y], window, shape), y)


def _winners(x: Array, window: Window) -> Array:
    """For each window, the tap of its first NaN or, if it has none, of its first maximum."""

    def find(x: Array) -> Array:
        best, *others = _taps(x, window, -np.inf)
        winner = jnp.zeros(best.shape, np.int32)
        for tap, value in enumerate(others, 1):
            wins = ~(value <= best) & (best == best)
            best, winner = jnp.where(wins, value, best), jnp.where(wins, tap, winner)
        return winner.astype(np.int8)

    return unfused(find, x)


def at_maximum(x: Array, tangent: Array, window: Window) -> Array:
    """For each window, the entry of `tangent` where `x` has its maximum."""
    if parts := window.parted():
        return at_maximum(maximum(x, parts[0]), at_maximum(x, tangent, parts[0]), parts[1])

    def pick(winners: Array, tangent: Array) -> Array:
        result, *others = _taps(tangent, window, 0)
        for tap, value in enumerate(others, 1):
            result = jnp.where(winners == tap, value, result)
        return result

    return unfused(pick, _winners(x, window), tangent)


def to_maximum(x: Array, cotangent: Array, window: Window) -> Array:
    """The transpose of `at_maximum`."""
    if parts := window.parted():
        return to_maximum(x, to_maximum(maximum(x, parts[0]), cotangent, parts[1]), parts[0])

    def term(_: Any, tap: Array, winners: Array, cotangent: Array) -> Array:
        return jnp.where(winners.astype(np.int32) == tap, cotangent, 0)

    def route(winners: Array, cotangent: Array) -> Array:
        return _spread(term, [winners, cotangent], window, x.shape)

    return unfused(route, _winners(x, window), cotangent)
