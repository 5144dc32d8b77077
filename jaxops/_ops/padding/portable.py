"""Borders from slices and concatenation, which every backend fuses and every mesh can split."""

from jax import Array, lax

from jaxops._ops.arrays import convert, widen
from jaxops._ops.padding.arguments import Widths
from jaxops._ops.padding.strips import fill_axis, span, strips


def extend(x: Array, widths: Widths, mode: str) -> Array:
    for axis, size in enumerate(x.shape):
        parts = [x]
        for strip in strips(mode, axis, size, widths[axis]):
            parts.insert(len(parts) * strip.is_after, strip.values(span(x, axis, *strip.source)))
        x = lax.concatenate(parts, axis)
    return x


def fold(grad: Array, widths: Widths, mode: str) -> Array:
    total = grad
    for axis, width in enumerate(widths):
        total = fold_axis(total, axis, width, mode)
    return convert(total, grad.dtype)


def fold_axis(grad: Array, axis: int, width: tuple[int, int], mode: str) -> Array:
    """Fold one axis, into the working precision."""
    before, size = width[0], grad.shape[axis] - sum(width)
    total = widen(span(grad, axis, before, before + size))
    for strip in strips(mode, axis, size, width):
        low, high = strip.source
        folded = strip.fold(span(grad, axis, *strip.place(before)))
        total += fill_axis(folded, axis, low, size - high)
    return total
