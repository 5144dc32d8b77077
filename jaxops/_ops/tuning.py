"""Choosing between an elementwise formula tuned for the CPU and the library's own."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array
from jax.extend import core
from jax.interpreters import batching, mlir

Formula = Callable[[Array], Array]

_choice_p = core.Primitive("jaxops_tuned")


def tuned_or_plain(tuned: Formula, plain: Formula, x: Array, small: int = 512) -> Array:
    """`tuned(x)` for float32 on a CPU, past `small` elements, and else `plain(x)`. It has no slope.

    Accelerators have the elementary functions in hardware. On a CPU, XLA runs a program on the
    caller's thread if it counts under 1,000 operations, among which those functions are free; a
    polynomial would cost a tiny array a change of thread. The choice is made last, when the
    platform is known and every `vmap` has added its axis.
    """
    if x.dtype != np.float32:
        return plain(x)
    return _choice_p.bind(x, tuned=tuned, plain=plain, small=small)


def _lower(ctx: Any, x: Any, *, tuned: Formula, plain: Formula, small: int, on_cpu: bool) -> Any:
    size = ctx.avals_in[0].size
    is_small = isinstance(size, int) and size <= small  # A symbolic size may be large.
    formula = tuned if on_cpu and not is_small else plain
    return mlir.lower_fun(formula, multiple_results=False)(ctx, x)


_choice_p.def_impl(lambda x, *, plain, **_: plain(x))
_choice_p.def_abstract_eval(lambda x, **_: x)
batching.defvectorized(_choice_p)
mlir.register_lowering(_choice_p, functools.partial(_lower, on_cpu=False))
mlir.register_lowering(_choice_p, functools.partial(_lower, on_cpu=True), "cpu")
