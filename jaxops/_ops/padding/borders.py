"""Borders that repeat the array: making them, and folding their gradient back.

Each is a primitive, so that its formulation is chosen last, when the platform is known and every
`vmap` has added its axis.
"""

from collections.abc import Callable
from typing import Any

from jax import Array
from jax.extend import core
from jax.interpreters import ad, batching

from jaxops._core.platforms import lower_by_platform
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

    def choose(x: Any, *, on_one_device: bool, **params: Any) -> Formulation:
        return on_cpu if on_one_device and cpu.suits(x, result_type(x, **params)) else anywhere

    primitive.def_impl(anywhere)
    primitive.def_abstract_eval(result_type)
    ad.deflinear2(primitive, lambda cotangent, x, **params: [transpose(cotangent, **params)])
    batching.primitive_batchers[primitive] = batch
    lower_by_platform(primitive, anywhere, choose)
    return primitive


_extend_p = _primitive("jaxops_extend", 1, portable.extend, cpu.extend, fold)
_fold_p = _primitive("jaxops_fold", -1, portable.fold, cpu.fold, extend)
