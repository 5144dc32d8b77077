"""The border on one side of one axis: what it holds, and where its gradient goes.

Nothing here grows with the width, and nothing is indexed, so any length and width will do.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._ops.arrays import widen


def span(x: Array, axis: int, start: int, stop: int) -> Array:
    return lax.slice_in_dim(x, start, stop, axis=axis)


def fill_axis(x: Array, axis: int, before: int, after: int, fill: Array | None = None) -> Array:
    config = [(before, after, 0) if other == axis else (0, 0, 0) for other in range(x.ndim)]
    return lax.pad(x, np.zeros((), x.dtype) if fill is None else fill, config)


@dataclasses.dataclass(frozen=True)
class Strip:
    """The `width` elements before, or after, an axis of `size` elements."""

    mode: str
    axis: int
    size: int
    width: int
    is_after: bool

    @property
    def position(self) -> int:
        """Where the strip starts, counted from the array's first element."""
        return self.size if self.is_after else -self.width

    def place(self, before: int) -> tuple[int, int]:
        """The strip's span, where the array starts at `before`."""
        return before + self.position, before + self.position + self.width

    def source_of(self, position: int) -> int:
        """The index that a position repeats, in a strip that is neither an edge nor wide."""
        if self.mode == "wrap":
            return position - self.size if self.is_after else position + self.size
        return (2 * self.size - 1 - self._skip if self.is_after else self._skip - 1) - position

    @property
    def is_edge(self) -> bool:
        return self.mode == "edge" or self.size == 1

    @property
    def _skip(self) -> int:
        return int(self.mode == "reflect")

    @property
    def is_wide(self) -> bool:
        """Whether the strip passes over the array more than once."""
        return not self.is_edge and self.width > self.size - self._skip

    @property
    def source(self) -> tuple[int, int]:
        """The span of the array that the strip repeats."""
        if self.is_wide:
            return 0, self.size
        skip, count = (0, 1) if self.is_edge else (self._skip, self.width)
        from_end = self.is_after != (self.mode == "wrap")
        start = self.size - skip - count if from_end else skip
        return start, start + count

    @property
    def _period(self) -> int:
        return self.size if self.mode == "wrap" else 2 * (self.size - self._skip)

    def values(self, source: Array) -> Array:
        """The strip, from its `source` span."""
        axis = self.axis
        if self.is_edge:
            return _repeat(source, axis, self.width)
        if not self.is_wide:
            return source if self.mode == "wrap" else lax.rev(source, [axis])
        if self.mode != "wrap":
            back = span(source, axis, self._skip, self.size - self._skip)
            source = lax.concatenate([source, lax.rev(back, [axis])], axis)
        phase = self.position % self._period
        periods = -(-(phase + self.width) // self._period)
        return span(_repeat(source, axis, periods), axis, phase, phase + self.width)

    def fold(self, grad: Array) -> Array:
        """The gradient of the `source` span, in the working precision, from the strip's."""
        axis, grad = self.axis, widen(grad)
        if self.is_edge:
            return _sum_repeats(grad, axis, 1)
        if not self.is_wide:
            return grad if self.mode == "wrap" else lax.rev(grad, [axis])
        phase = self.position % self._period
        grad = fill_axis(grad, axis, phase, -(phase + self.width) % self._period)
        grad = _sum_repeats(grad, axis, self._period)
        if self.mode == "wrap":
            return grad
        back = lax.rev(span(grad, axis, self.size, self._period), [axis])
        return span(grad, axis, 0, self.size) + fill_axis(back, axis, self._skip, self._skip)


def _resized(x: Array, axis: int, sizes: tuple[int, ...], replacing: int = 1) -> Array:
    """Reshape at `axis`, which is not sharded, leaving the other axes' sharding alone."""
    sharding = jax.typeof(x).sharding
    spec = (*sharding.spec[:axis], *[None] * len(sizes), *sharding.spec[axis + replacing :])
    shape = (*x.shape[:axis], *sizes, *x.shape[axis + replacing :])
    is_sharded = any(spec)
    return lax.reshape(
        x, shape, out_sharding=sharding.update(spec=jax.P(*spec)) if is_sharded else None
    )


def _repeat(x: Array, axis: int, times: int) -> Array:
    shape = (*x.shape[:axis], times, *x.shape[axis:])
    if x.shape[axis] == 1:
        return lax.broadcast_in_dim(x, shape[: axis + 1] + shape[axis + 2 :], range(x.ndim))
    copies = lax.broadcast_in_dim(x, shape, [a + (a >= axis) for a in range(x.ndim)])
    return _resized(copies, axis, (times * x.shape[axis],), replacing=2)


def _sum_repeats(x: Array, axis: int, period: int) -> Array:
    times = x.shape[axis] // period
    if times <= 8:  # Adding a few slices fuses, and is several times as fast as a reduction.
        first, *rest = (span(x, axis, i * period, (i + 1) * period) for i in range(times))
        return sum(rest, first)
    return jnp.sum(_resized(x, axis, (times, period)), axis)


def strips(mode: str, axis: int, size: int, width: tuple[int, int]) -> list[Strip]:
    return [Strip(mode, axis, size, count, bool(side)) for side, count in enumerate(width) if count]
