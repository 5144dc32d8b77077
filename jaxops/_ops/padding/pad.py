"""`pad`."""

import functools
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._core.autodiff import differentiable
from jaxops._core.dtypes import is_key
from jaxops._ops import arrays
from jaxops._ops.padding import borders
from jaxops._ops.padding.arguments import Widths, check_size, crop_of, read_fill, read_widths
from jaxops._ops.padding.strips import fill_axis, span


def pad(
    x: ArrayLike,
    pad_width: Any,
    mode: Literal["constant", "edge", "reflect", "symmetric", "wrap"] = "constant",
    *,
    constant_values: Any = 0,
) -> Array:
    """Pad an array of any dtype as `numpy.pad` does. The backward pass saves no array.

    Args:
        x: The array.
        pad_width: One width, one `(before, after)` pair, a pair for each axis, or a dict from axes
            to widths. A width may exceed its axis. A negative one crops, after the padding.
        mode: How `[1, 2, 3]` is extended: `constant` 0 0 | 1 2 3, `edge` 1 1 | 1 2 3,
            `reflect` 3 2 | 1 2 3, `symmetric` 2 1 | 1 2 3, `wrap` 2 3 | 1 2 3.
        constant_values: The fill for `constant`: one number, one pair, or a pair for each axis. It
            may be traced, and gets its gradient. An integer array must hold it exactly.
    """
    if not isinstance(x, Array):
        x = arrays.as_array("pad", "x", x, real=False)
    widths = read_widths(pad_width, x.shape, mode)
    if mode == "constant" and is_key(x.dtype):
        raise TypeError("pad: `x` holds PRNG keys, which have no constant. Use another mode.")
    if type(constant_values) is int and constant_values == 0:
        return _pad(x, None, widths, mode)
    if mode != "constant":
        fills = jax.tree.leaves(constant_values)
        if any(isinstance(fill, jax.core.Tracer) or np.any(fill) for fill in fills):
            raise ValueError(
                f"pad: `constant_values` has no effect in mode {mode!r}. Leave it out."
            )
        return _pad(x, None, widths, mode)
    return _pad(x, read_fill(constant_values, x.dtype, x.ndim), widths, mode)


@functools.partial(jax.jit, static_argnames=("widths", "mode"))
def _pad(x: Array, fill: Array | None, widths: Widths, mode: str) -> Array:
    if is_key(x.dtype):
        data = jax.random.key_data(x)
        data = _pad(data, None, (*widths, *[(0, 0)] * (data.ndim - x.ndim)), mode)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
    sharding = jax.typeof(x).sharding
    entries = list(sharding.spec.partitions)
    spec = [
        entry if width == (0, 0) else None for entry, width in zip(entries, widths, strict=True)
    ]
    if spec == entries:
        return _pad_whole_axes(x, fill, widths, mode)
    # On an explicit mesh, gather the padded axes, and split them again where they still divide.
    y = _pad_whole_axes(jax.reshard(x, sharding.update(spec=jax.P(*spec))), fill, widths, mode)
    for axis, entry in enumerate(entries):
        names = entry if isinstance(entry, tuple) else (entry,) if entry else ()
        if y.shape[axis] % math.prod(sharding.mesh.shape[name] for name in names) == 0:
            spec[axis] = entry
    return jax.reshard(y, sharding.update(spec=jax.P(*spec)))


def _pad_whole_axes(x: Array, fill: Array | None, widths: Widths, mode: str) -> Array:
    grown = tuple((before - crop_of(before), after - crop_of(after)) for before, after in widths)
    check_size(x, grown)
    cropped = [(crop_of(before), crop_of(after), 0) for before, after in widths]
    restored = [(-before, -after, 0) for before, after, _ in cropped]
    fills = () if fill is None else (fill,)
    fill_shape = None if fill is None else fill.shape

    def value(x: Array, *fill: Array) -> Array:
        y = _fill(x, grown, *fill) if mode == "constant" else borders.extend(x, grown, mode)
        return arrays.typed_like(_zero_pad(y, cropped), x)

    def backward(wants_fill: Any, grad: Array) -> list[Array | None]:
        grad = _zero_pad(grad, restored)
        if mode != "constant":
            return [borders.fold(grad, grown, mode)]
        inside = _zero_pad(grad, [(-before, -after, 0) for before, after in grown])
        if wants_fill is None:
            return [inside, *[None] * len(fills)]
        return [inside, _fill_gradient(grad, grown, fill_shape)]

    def save(needs: list[bool], *_: Array) -> Any:
        return () if any(needs[1:]) else None

    if not arrays.is_float(x):
        return value(x, *fills)
    return differentiable(value, save, backward, is_linear=True)(x, *fills)


def _zero_pad(x: Array, config: list[tuple[int, int, int]]) -> Array:
    if all(crop_of(width) == width for row in config for width in row):
        starts = [-before for before, _, _ in config]
        return lax.slice(
            x, starts, [n + after for n, (_, after, _) in zip(x.shape, config, strict=True)]
        )
    return lax.pad(x, np.zeros((), x.dtype), config)


def _fill(x: Array, widths: Widths, fill: Array | None = None) -> Array:
    if fill is None or fill.size == 1:
        value = np.zeros((), x.dtype) if fill is None else fill[0, 0]
        return lax.pad(x, value, [(*width, 0) for width in widths])
    fill = jnp.broadcast_to(fill, (x.ndim, 2))
    for axis, (before, after) in enumerate(widths):  # Corners belong to the later axis.
        for side, width in enumerate(((before, 0), (0, after))):
            if width != (0, 0):
                x = fill_axis(x, axis, *width, fill[axis, side])
    return x


def _fill_gradient(grad: Array, widths: Widths, shape: Any) -> Array:
    dtype, grad = grad.dtype, arrays.widen(grad)
    rows = []
    for axis, (before, after) in reversed(list(enumerate(widths))):
        end = grad.shape[axis] - after
        if (before, after) != (0, 0):
            sides = span(grad, axis, 0, before), span(grad, axis, end, end + after)
            rows.append(jnp.stack([jnp.sum(side) for side in sides]))
            grad = span(grad, axis, before, end)
        else:  # The axis may be sharded, and then it cannot be sliced.
            rows.append(jnp.zeros(2, grad.dtype))
    table = jnp.stack(rows[::-1]) if rows else jnp.zeros((1, 2), grad.dtype)
    return jnp.sum(table, [i for i in (0, 1) if shape[i] == 1], keepdims=True).astype(dtype)
