"""Choosing between an elementwise formula tuned for the CPU and the library's own."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.extend import core
from jax.interpreters import batching

from jaxops._core.platforms import lower_by_platform

Formula = Callable[[Array], Array]

_SMALL = 512

_choice_p = core.Primitive("jaxops_tuned")


def tuned_or_plain(tuned: Formula, plain: Formula, x: Array) -> Array:
    """`tuned(x)` for float32 on a CPU, unless it is tiny, and else `plain(x)`. It has no slope.

    Accelerators have the elementary functions in hardware. On a CPU, XLA runs a program on the
    caller's thread if it counts under 1,000 operations, among which those functions are free; a
    polynomial would cost a tiny array a change of thread.
    """
    if x.dtype != np.float32:
        return plain(x)
    return _choice_p.bind(x, tuned=tuned, plain=plain)


@jax.custom_jvp
def in_one_loop(y: Array) -> Array:
    """`y`, whose formula a reduction that follows it will not break up.

    On a CPU, XLA hands a reduction to a library, with as much of its operand's formula as that
    library knows, and stores every value on the border. It stops at this rounding to full width.
    """
    return tuned_or_plain(_round_to_float32, _unchanged, y)


in_one_loop.defjvps(lambda tangent, *_: tangent)


def _round_to_float32(y: Array) -> Array:
    return lax.reduce_precision(y, exponent_bits=8, mantissa_bits=23)


def _unchanged(y: Array) -> Array:
    return y


def _plain(x: Array, *, plain: Formula, **_: Any) -> Array:
    return plain(x)


def _tuned(x: Array, *, tuned: Formula, **_: Any) -> Array:
    return tuned(x)


def _on_cpu(x: Any, **_: Any) -> Callable[..., Array]:
    is_small = isinstance(x.size, int) and x.size <= _SMALL  # A symbolic size may be large.
    return _plain if is_small else _tuned


_choice_p.def_impl(_plain)
_choice_p.def_abstract_eval(lambda x, **_: x)
batching.defvectorized(_choice_p)
lower_by_platform(_choice_p, _plain, _on_cpu)
