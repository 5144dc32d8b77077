"""Borders that repeat the array: making them, and folding their gradient back."""

from jax import Array, lax

from jaxops._ops.arrays import convert, widen
from jaxops._ops.pad_arguments import Widths
from jaxops._ops.strips import Strip, span, zero_extend


def _strips(mode: str, axis: int, size: int, widths: Widths) -> list[Strip]:
    return [Strip(mode, axis, size, w, bool(side)) for side, w in enumerate(widths[axis]) if w]


def extend(x: Array, widths: Widths, mode: str) -> Array:
    for axis, size in enumerate(x.shape):
        parts = [x]
        for strip in _strips(mode, axis, size, widths):
            parts.insert(len(parts) * strip.is_after, strip.values(span(x, axis, *strip.source)))
        x = lax.concatenate(parts, axis)
    return x


def fold(grad: Array, widths: Widths, mode: str) -> Array:
    dtype = grad.dtype
    for axis, (before, after) in enumerate(widths):
        size = grad.shape[axis] - before - after
        total = widen(span(grad, axis, before, before + size))
        for strip in _strips(mode, axis, size, widths):
            start, (low, high) = before + strip.position, strip.source
            folded = strip.fold(span(grad, axis, start, start + strip.width))
            total += zero_extend(folded, axis, low, size - high)
        grad = total
    return convert(grad, dtype)
