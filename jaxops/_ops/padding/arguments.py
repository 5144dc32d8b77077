"""Reading the arguments of `pad`, in every form that `numpy.pad` takes."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Widths = tuple[tuple[int, int], ...]

MODES = ("constant", "edge", "reflect", "symmetric", "wrap")

_ADDRESSABLE_BYTES = 2**57


def _pairs(name: str, values: Any, ndim: int) -> Any:
    """`values` as an array of `(before, after)` rows, which broadcasts to one for each axis."""
    if values.shape not in ((), (1,), (2,), (1, 1), (1, 2), (ndim, 1), (ndim, 2)):
        raise ValueError(
            f"pad: `{name}` has shape {values.shape}, for an array with {ndim} axes. "
            "Pass one number, one (before, after) pair, or a pair for each axis."
        )
    return values.reshape((1,) * (2 - values.ndim) + values.shape)


def read_widths(pad_width: Any, shape: tuple[int, ...], mode: str) -> Widths:
    if mode not in MODES:
        raise ValueError(f"pad: `mode` is {mode!r}. Choose from {', '.join(MODES)}.")
    if isinstance(pad_width, Mapping):
        pad_width = _from_axes(pad_width, len(shape))
    try:
        array = np.asarray(pad_width)
    except jax.errors.TracerArrayConversionError:
        raise TypeError(
            "pad: `pad_width` is traced, but it sets the result's shape. "
            "Pass Python integers, as a static argument under jit."
        ) from None
    except ValueError:
        raise ValueError(
            f"pad: `pad_width` is {pad_width!r}. Pass a (before, after) pair for each axis."
        ) from None
    if not shape and not array.size:
        return ()
    if array.dtype.kind not in "iu" and not _are_integer_objects(array, mode):
        raise TypeError(f"pad: `pad_width` is {pad_width!r}. Pass integers.")
    rows = _pairs("pad_width", array, len(shape)).tolist()
    widths = tuple((row[0], row[-1]) for row in (rows if len(rows) != 1 else rows * len(shape)))
    for axis, (size, (before, after)) in enumerate(zip(shape, widths, strict=True)):
        if crop_of(before) + crop_of(after) and size + before + after < 0:
            raise ValueError(
                f"pad: `pad_width` {(before, after)} crops more than axis {axis} has, "
                f"which is {size}."
            )
        if mode != "constant" and size == 0 and max(before, after) > 0:
            raise ValueError(
                f"pad: axis {axis} is empty, so `mode` {mode!r} has nothing to repeat. "
                "Use mode 'constant', or a `pad_width` of 0 there."
            )
    return widths


def _are_integer_objects(widths: np.ndarray, mode: str) -> bool:
    """Whether widths are integers past 64 bits, or sizes that `jax.export` leaves open."""
    return widths.dtype == object and all(
        type(width) is int or (mode == "constant" and jax.export.is_symbolic_dim(width))
        for width in widths.flat
    )


def check_size(x: jax.Array, widths: Widths) -> None:
    """Refuse a result that no machine could hold. XLA aborts the process if its size overflows."""
    shape = tuple(size + sum(width) for size, width in zip(x.shape, widths, strict=True))
    known = [size for size in shape if not jax.export.is_symbolic_dim(size) and size]
    if math.prod(known) * x.dtype.itemsize > _ADDRESSABLE_BYTES:
        raise ValueError(
            f"pad: `pad_width` would grow shape {x.shape} to {shape}, which is more than any "
            "machine can address. Pass smaller widths."
        )


def crop_of(width: int) -> int:
    return 0 if jax.export.is_symbolic_dim(width) else min(width, 0)


def _from_axes(pad_width: Mapping[Any, Any], ndim: int) -> list[Any]:
    widths: list[Any] = [(0, 0)] * ndim
    for axis, width in pad_width.items():
        if axis not in range(-ndim, ndim):
            raise ValueError(
                f"pad: `pad_width` names axis {axis!r}, but the array has {ndim} axes."
            )
        widths[axis] = width if np.ndim(width) else (width, width)
    return widths


def read_fill(constant_values: Any, dtype: Any, ndim: int) -> Any:
    """The fill in `dtype`, as a table that broadcasts to a (before, after) row for each axis."""
    if type(constant_values) in (int, float) and constant_values:
        return _scalar_fill(constant_values, dtype)
    leaves, tree = jax.tree.flatten(constant_values)
    if not leaves or isinstance(constant_values, Mapping):
        raise TypeError(f"pad: `constant_values` is {constant_values!r}. Pass numbers.")
    cast = jax.tree.unflatten(tree, [_cast(leaf, dtype) for leaf in leaves])
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)
    try:
        values = (jnp if is_traced else np).asarray(cast)
    except (TypeError, ValueError):
        raise ValueError(
            f"pad: `constant_values` is {constant_values!r}. "
            "Pass a (before, after) pair for each axis."
        ) from None
    return _pairs("constant_values", values, ndim)


@functools.lru_cache(64, typed=True)
def _scalar_fill(value: float, dtype: Any) -> np.ndarray:
    return _cast(value, dtype).reshape(1, 1)


def _cast(value: Any, dtype: Any) -> Any:
    is_exact = not jnp.issubdtype(dtype, jnp.inexact)
    if isinstance(value, jax.core.Tracer):
        # Its value cannot be checked, so its type must vouch for it.
        fits = np.can_cast(value.dtype, dtype)
        if (is_exact and not fits) or (jnp.iscomplexobj(value) and dtype.kind != "c"):
            raise TypeError(
                f"pad: `constant_values` is a traced {value.dtype}, which {dtype} may not hold. "
                "Convert it, or the array."
            )
        return jnp.asarray(value).astype(dtype)
    if not isinstance(value, int | float | complex | np.generic | np.ndarray | jax.Array):
        raise TypeError(f"pad: `constant_values` holds {value!r}. Pass numbers.")
    numbers = np.asarray(value).astype(object)  # Python compares its numbers exactly.
    try:
        with np.errstate(over="ignore"):
            cast = np.array(numbers.tolist(), dtype)
    except (TypeError, ValueError, OverflowError):
        cast = None
    if cast is None or (is_exact and (cast.astype(object) != numbers).any()):
        raise ValueError(
            f"pad: `constant_values` holds {value!r}, which {dtype} cannot hold exactly. "
            "Pass a value that it can, or convert the array."
        )
    return cast
