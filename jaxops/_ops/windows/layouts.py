"""From a convolution in any layout, with any groups and mapped axes, to the CPU's one layout."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._ops.arrays import convert
from jaxops._ops.windows import geometry
from jaxops._ops.windows.geometry import Geometry

INPUT, KERNEL, OUTPUT = range(3)

_SMALL = 1 << 12
"""Multiplications, below which no form repays its longer program."""

# A mapped axis that two sides have joins an axis that those two share already.
_JOINS = {
    frozenset({INPUT, OUTPUT}): "batch",
    frozenset({INPUT, KERNEL}): "in",
    frozenset({KERNEL, OUTPUT}): "out",
    frozenset({INPUT, KERNEL, OUTPUT}): "each",
}


class Convolution(NamedTuple):
    options: tuple[tuple[str, Any], ...]
    """The keywords of `lax.conv_general_dilated`."""
    types: tuple[Any, ...]
    """Of the input, the kernel and the output."""
    mapped: tuple[frozenset[int], ...]
    """For each axis that `vmap` has added, outermost first, the sides that have it in front."""

    def __repr__(self) -> str:
        return ", ".join(aval.str_short() for aval in self.types)


class _Side(NamedTuple):
    """How one side's array becomes that of the CPU's layout: split, transposed, and merged."""

    split: list[int]
    order: list[int]
    merged: list[int]

    def to_cpu(self, x: Array) -> Array:
        return x.reshape(self.split).transpose(self.order).reshape(self.merged)

    def from_cpu(self, x: Array, shape: Sequence[int]) -> Array:
        back = sorted(range(len(self.order)), key=self.order.__getitem__)
        return x.reshape([self.split[axis] for axis in self.order]).transpose(back).reshape(shape)


def _side(of: Convolution, side: int) -> _Side:
    options, shape = dict(of.options), of.types[side].shape
    features, batches = options["feature_group_count"], options["batch_group_count"]
    leading = [_JOINS[sides] for sides in of.mapped if side in sides]
    spec = options["dimension_numbers"][side]
    space = list(range(len(spec) - 2))
    first, second = {
        INPUT: (("batch", batches), ("in", features)),
        KERNEL: (("out", features * batches), ("in", 1)),
        OUTPUT: (("batch", 1), ("out", features * batches)),
    }[side]
    roles = dict(zip(spec, [first, second, *((axis, 1) for axis in space)], strict=True))
    axes: list[tuple[Any, int]] = list(zip(leading, shape, strict=False))
    for axis, size in enumerate(shape[len(leading) :]):
        name, groups = roles[axis]
        axes += [("group", groups), (name, size // groups)]
    names = {
        INPUT: ["each", "batch", *space, "group", "in"],
        KERNEL: ["each", *space, "in", "group", "out"],
        OUTPUT: ["each", "batch", *space, "group", "out"],
    }[side]
    order = [i for name in names for i, (own, _) in enumerate(axes) if own == name]
    merged = [math.prod(size for own, size in axes if own == name) for name in names]
    return _Side([size for _, size in axes], order, merged)


def _geometry(of: Convolution) -> Geometry:
    options = dict(of.options)
    shapes = [tuple(_side(of, side).merged[1:]) for side in (INPUT, KERNEL, OUTPUT)]
    names = ("window_strides", "padding", "lhs_dilation", "rhs_dilation")
    return Geometry(*shapes, *(tuple(options[name]) for name in names))  # type: ignore[arg-type]


def suits(of: Convolution) -> bool:
    sizes = [size for aval in of.types for size in aval.shape]
    if not all(type(size) is int and size > 0 for size in sizes):
        return False
    shapes = _geometry(of)
    work = of.types[OUTPUT].size * math.prod(shapes.kernel[:-2])
    return work > _SMALL and geometry.suits(shapes)


def tuned(a: Array, b: Array, *, of: Convolution, gives: int) -> Array:
    dtype = jnp.float64 if any(aval.dtype == jnp.float64 for aval in of.types) else jnp.float32
    sides = [_side(of, side) for side in (INPUT, KERNEL, OUTPUT)]
    result_side, shapes = sides.pop(gives), _geometry(of)
    a, b = (side.to_cpu(convert(x, dtype)) for side, x in zip(sides, (a, b), strict=True))
    form = (geometry.input_gradient, geometry.kernel_gradient, geometry.output)[gives]
    one = functools.partial(form, shapes)
    with jax.numpy_rank_promotion("allow"):
        result = one(a[0], b[0]) if len(a) == 1 else lax.map(lambda pair: one(*pair), (a, b))
    return convert(result_side.from_cpu(result, of.types[gives].shape), of.types[gives].dtype)
