"""Convolution, as one primitive for the value and both gradients.

An input, a kernel and an output are three sides of one trilinear form. The primitive takes two and
gives the third, so each of its transposes is the primitive again, to every order. It keeps the axes
that `vmap` adds, and its form is chosen at lowering.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core
from jax.interpreters import ad, batching

from jaxops._core.platforms import lower_by_platform, run_compiled
from jaxops._core.primitive import vary_alike
from jaxops._ops.windows import layouts
from jaxops._ops.windows.layouts import INPUT, KERNEL, OUTPUT, Convolution

convolution_p = core.Primitive("jaxops_convolution")


def from_equation(equation: Any) -> dict[str, Any] | None:
    """The parameters that stand for an equation of JAX's own convolution, if it has any to gain."""
    types = tuple(var.aval for var in (*equation.invars, *equation.outvars))
    if not all(jnp.issubdtype(aval.dtype, jnp.floating) for aval in types):
        return None
    types = tuple(aval.update(weak_type=False) for aval in types)
    return {"of": Convolution(tuple(equation.params.items()), types, ()), "gives": OUTPUT}


def _known(gives: int) -> list[int]:
    return [side for side in (INPUT, KERNEL, OUTPUT) if side != gives]


def _portable(a: Array, b: Array, *, of: Convolution, gives: int) -> Array:
    """JAX's own convolution, batching and transposes."""

    def forward(mapped: Sequence[Any], x: Array, w: Array) -> Array:
        if not mapped:
            return lax.conv_general_dilated(x, w, **dict(of.options))
        axes = [0 if side in mapped[0] else None for side in (INPUT, KERNEL)]
        y = jax.vmap(functools.partial(forward, mapped[1:]), axes)(x, w)
        return y if OUTPUT in mapped[0] else y.sum(0)

    whole = functools.partial(forward, of.mapped)
    if gives == OUTPUT:
        return whole(a, b)
    linear = (lambda x: whole(x, a)) if gives == INPUT else (lambda w: whole(a, w))
    return jax.linear_transpose(linear, of.types[gives])(b)[0]


def _on_cpu(*_: Any, on_one_device: bool, of: Convolution, gives: int) -> Any:
    return layouts.tuned if on_one_device and layouts.suits(of) else _portable


def _transpose(cotangent: Any, a: Any, b: Any, *, of: Convolution, gives: int) -> list[Any]:
    if isinstance(cotangent, ad.Zero):
        return [None, None]
    sides = dict(zip(_known(gives), (a, b), strict=True)) | {gives: cotangent}
    (wanted,) = (side for side, x in sides.items() if ad.is_undefined_primal(x))
    result = convolution_p.bind(*(sides[side] for side in _known(wanted)), of=of, gives=wanted)
    return [result if side == wanted else None for side in _known(gives)]


def _batch(axis: Any, operands: Any, dims: Any, *, of: Convolution, gives: int) -> Any:
    if all(dim is None for dim in dims):
        return convolution_p.bind(*operands, of=of, gives=gives), None
    sides = frozenset(
        [gives, *(s for s, d in zip(_known(gives), dims, strict=True) if d is not None)]
    )
    operands = vary_alike(
        [x if d is None else jnp.moveaxis(x, d, 0) for x, d in zip(operands, dims, strict=True)]
    )
    varying = jax.typeof(operands[0]).manual_axis_type
    types = tuple(
        (
            core.unmapped_aval(axis.size, 0, aval, axis.explicit_mesh_axis)
            if side in sides
            else aval
        ).update(manual_axis_type=varying)
        for side, aval in enumerate(of.types)
    )
    of = Convolution(of.options, types, (sides, *of.mapped))
    return convolution_p.bind(*operands, of=of, gives=gives), 0


convolution_p.def_impl(run_compiled(convolution_p))
convolution_p.def_abstract_eval(
    lambda a, b, *, of, gives: of.types[gives].update(weak_type=a.weak_type and b.weak_type)
)
ad.defjvp(
    convolution_p,
    lambda tangent, a, b, **params: convolution_p.bind(tangent, b, **params),
    lambda tangent, a, b, **params: convolution_p.bind(a, tangent, **params),
)
ad.primitive_transposes[convolution_p] = _transpose
batching.fancy_primitive_batchers[convolution_p] = _batch
lower_by_platform(convolution_p, _portable, _on_cpu)
