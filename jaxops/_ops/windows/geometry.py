"""Reducing each side of any convolution to a few plain forms.

An input is `(batch, *space, group, in)`, a kernel `(*window, in, group, out)`, and an output
`(batch, *space, group, out)`. Nothing is ever multiplied by a zero that stands for a missing
weight, so an infinity stays in its own group and windows.
"""

import itertools
import math
from types import ModuleType
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._ops.windows import dense, depthwise, slices
from jaxops._ops.windows.slices import Padding, Sizes

_MOST_PHASES = 16


class Geometry(NamedTuple):
    input: Sizes
    kernel: Sizes
    output: Sizes
    strides: Sizes
    padding: Padding
    input_dilation: Sizes
    dilation: Sizes

    @property
    def window(self) -> Sizes:
        return self.kernel[:-3]

    def adjoint(self) -> "Geometry":
        """The convolution from output to input, whose kernel is `_adjoint` of this one's."""
        padding = []
        for axis, (low, _) in enumerate(self.padding):
            reach = (self.window[axis] - 1) * self.dilation[axis]
            size = (self.input[1 + axis] - 1) * self.input_dilation[axis]
            padding.append(
                (reach - low, size + low - (self.output[1 + axis] - 1) * self.strides[axis])
            )
        kernel = (*self.window, *self.kernel[:-4:-1])
        return Geometry(
            self.output,
            kernel,
            self.input,
            self.input_dilation,
            tuple(padding),
            self.strides,
            self.dilation,
        )


def _adjoint(w: Array) -> Array:
    return lax.rev(w, range(w.ndim - 3)).swapaxes(-1, -3)


def suits(g: Geometry) -> bool:
    """Strides in both directions, and very many phases, are left to XLA."""
    spacing = max(g.strides, g.input_dilation, key=math.prod)
    has_both = max(g.strides, default=1) > 1 < max(g.input_dilation, default=1)
    is_few = math.prod(spacing) <= _MOST_PHASES or _is_tiled(g, spacing)
    crops_all = any(
        size + min(low, 0) + min(high, 0) <= 0
        for size, (low, high) in zip(g.input[1:], g.padding, strict=False)
    )
    # Places are counted in int32, with their padding.
    fits = max(math.prod(g.input[:-2]), math.prod(g.output[:-2])) < 1 << 30
    return 1 <= len(g.window) <= 3 and is_few and fits and not has_both and not crops_all


def _is_tiled(g: Geometry, spacing: Sizes) -> bool:
    """Whether every phase has the same taps."""
    axes = zip(g.window, spacing, g.dilation, strict=True)
    return all(step == 1 or (width % step == 0 and gap == 1) for width, step, gap in axes)


def _form(g: Geometry) -> ModuleType:
    return depthwise if depthwise.suits(*g.kernel[-3:]) else dense


def output(g: Geometry, x: Array, w: Array) -> Array:
    places = g.output[1:-2]
    if max(g.input_dilation) > 1:
        return _transposed(g, x, w)
    is_wide = math.prod(g.window) > max(math.prod(places), slices.MOST_TAPS)
    if is_wide and depthwise.suits(len(x), *g.kernel[-2:]):
        # This is the kernel's gradient of a convolution with the batch for its input channels.
        x, y = x.swapaxes(0, -1), jnp.moveaxis(w, -3, 0)
        w = depthwise.kernel_gradient(x, y, places, g.dilation, g.padding, g.strides)
        return jnp.moveaxis(w, -3, 0)
    return _form(g).correlate(x, w, g.strides, g.padding, g.dilation)


def input_gradient(g: Geometry, w: Array, y: Array) -> Array:
    return output(g.adjoint(), y, _adjoint(w))


def kernel_gradient(g: Geometry, x: Array, y: Array) -> Array:
    if max(g.input_dilation) > 1:
        return _adjoint(kernel_gradient(g.adjoint(), y, x))
    return _form(g).kernel_gradient(x, y, g.window, g.strides, g.padding, g.dilation)


def _transposed(g: Geometry, x: Array, w: Array) -> Array:
    """With zeros between the inputs, each phase of the output has only some of the taps."""
    if _form(g) is depthwise and max(g.dilation) == 1 and depthwise.can_spread(w, g.input_dilation):
        starts = tuple(width - 1 - low for width, (low, _) in zip(g.window, g.padding, strict=True))
        return depthwise.spread(x, w, g.input_dilation, starts, g.output[1:-2])
    if _is_tiled(g, g.input_dilation):
        return _phases_as_channels(g, x, w)
    spacing, rank = g.input_dilation, len(g.window)
    rows = [-(-size // step) for size, step in zip(g.output[1:-2], spacing, strict=True)]
    phases = [_phase(g, x, w, phase, rows) for phase in np.ndindex(spacing)]
    stacked = jnp.stack(phases, rank + 1).reshape(len(x), *rows, *spacing, *g.output[-2:])
    return _interleaved(
        stacked,
        rank,
        [
            (0, size - row * step)
            for size, row, step in zip(g.output[1:-2], rows, spacing, strict=True)
        ],
    )


def _phase(g: Geometry, x: Array, w: Array, phase: Sizes, rows: list[int]) -> Array:
    index, padding, dilation = [], [], []
    for axis, offset in enumerate(phase):
        step, gap, low = g.input_dilation[axis], g.dilation[axis], g.padding[axis][0]
        used = [tap for tap in range(g.window[axis]) if (offset + tap * gap - low) % step == 0]
        if not used:
            return jnp.zeros((len(x), *rows, *g.output[-2:]), x.dtype)
        first, last = ((offset + tap * gap - low) // step for tap in (used[0], used[-1]))
        index.append(slice(used[0], None, step // math.gcd(step, gap)))
        padding.append((-first, rows[axis] + last - g.input[1 + axis]))
        dilation.append(gap // math.gcd(step, gap))
    ones = (1,) * len(phase)
    return _form(g).correlate(x, w[tuple(index)], ones, tuple(padding), tuple(dilation))


def _phases_as_channels(g: Geometry, x: Array, w: Array) -> Array:
    """One convolution, with an output channel for each phase of each channel."""
    spacing, rank, (ins, groups, outs) = g.input_dilation, len(g.window), g.kernel[-3:]
    steps = slices.overlaps(g.window, spacing)
    w = w.reshape(*itertools.chain(*zip(steps, spacing, strict=True)), ins, groups, outs)
    within = list(range(1, 2 * rank, 2))
    w = lax.rev(w, within).transpose(*range(0, 2 * rank, 2), -3, -2, *within, -1)
    reaches = [(count - 1) * gap for count, gap in zip(steps, g.dilation, strict=True)]
    w, padding = w.reshape(*steps, ins, groups, -1), tuple((reach, reach) for reach in reaches)
    form = depthwise if depthwise.suits(*w.shape[-3:]) else dense
    y = form.correlate(x, w, (1,) * rank, padding, g.dilation)
    y = jnp.moveaxis(y.reshape(*y.shape[:-1], *spacing, outs), rank + 1, -2)
    crop = []
    for axis, (low, _) in enumerate(g.padding):
        before = low - (g.window[axis] - 1) * g.dilation[axis]
        crop.append((before, g.output[1 + axis] - before - y.shape[1 + axis] * spacing[axis]))
    return _interleaved(y, rank, crop)


def _interleaved(y: Array, rank: int, padding: list[tuple[int, int]]) -> Array:
    """From `(batch, *rows, *phases, group, out)` to an output."""
    pairs = [(1 + axis, 1 + rank + axis) for axis in range(rank)]
    sizes = [y.shape[row] * y.shape[phase] for row, phase in pairs]
    y = y.transpose(0, *itertools.chain(*pairs), -2, -1).reshape(len(y), *sizes, *y.shape[-2:])
    return slices.padded(y, ((0, 0), *padding))
