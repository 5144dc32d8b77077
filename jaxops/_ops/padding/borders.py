"""Borders that repeat the array: making them, and folding their gradient back.

Each is a primitive, so that its formulation is chosen last, when the platform is known and every
`vmap` has added its axis.
"""

import functools
from collections.abc import Callable
from typing import Any

from jax import Array
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxops._ops.padding import cpu, portable
from jaxops._ops.padding.arguments import Widths

Formulation = Callable[..., Array]
"""Takes an array, `widths` and `mode`."""


def extend(x: Array, widths: Widths, mode: str) -> Array:
    return _extend_p.bind(x, widths=widths, mode=mode) if any(map(any, widths)) else x


def fold(grad: Array, widths: Widths, mode: str) -> Array:
    return _fold_p.bind(grad, widths=widths, mode=mode) if any(map(any, widths)) else grad


def _primitive(
    name: str, sign: int, anywhere: Formulation, on_cpu: Formulation, transpose: Formulation
) -> core.Primitive:
    primitive = core.Primitive(name)

    def result_type(x: Any, *, widths: Widths, mode: str) -> Any:
        return x.update(
            shape=tuple(n + sign * sum(w) for n, w in zip(x.shape, widths, strict=True))
        )

    def batch(operands: Any, dims: Any, *, widths: Widths, mode: str) -> tuple[Array, int]:
        (x,), (dim,) = operands, dims
        return primitive.bind(x, widths=(*widths[:dim], (0, 0), *widths[dim:]), mode=mode), dim

    def lower(formulation: Formulation, ctx: Any, x: Any, **params: Any) -> Any:
        (aval,) = ctx.avals_in
        is_split = getattr(ctx.module_context.axis_context, "num_devices", 2) > 1
        if is_split or not aval.sharding.mesh.empty or not cpu.suits(aval, *ctx.avals_out):
            formulation = anywhere
        return mlir.lower_fun(formulation, multiple_results=False)(ctx, x, **params)

    primitive.def_impl(anywhere)
    primitive.def_abstract_eval(result_type)
    ad.deflinear2(primitive, lambda cotangent, x, **params: [transpose(cotangent, **params)])
    batching.primitive_batchers[primitive] = batch
    mlir.register_lowering(primitive, functools.partial(lower, anywhere))
    mlir.register_lowering(primitive, functools.partial(lower, on_cpu), "cpu")
    return primitive


_extend_p = _primitive("jaxops_extend", 1, portable.extend, cpu.extend, fold)
_fold_p = _primitive("jaxops_fold", -1, portable.fold, cpu.fold, extend)
