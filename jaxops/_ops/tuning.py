"""Choosing between an elementwise formula tuned for the CPU and the library's own."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.extend import core
from jax.interpreters import batching

from jaxops._core.platforms import lower_by_platform
from jaxops._ops.arrays import unfused

Formula = Callable[[Array], Array]

_SMALL = 512
# Older versions split a polynomial's loop between threads from 2,000 elements on, at a loss.
_MEDIUM = 1 << 15 if jax.__version_info__ < (0, 12, 2) else _SMALL

_choice_p = core.Primitive("jaxops_tuned")


def tuned_or_plain(tuned: Formula, plain: Formula, x: Array, is_light: bool = False) -> Array:
    """`tuned(x)` for float32 on a CPU, unless it is tiny, and else `plain(x)`. It has no slope.

    Accelerators have the elementary functions in hardware. On a CPU, XLA runs a program on the
    caller's thread if it counts under 1,000 operations, among which those functions are free; a
    polynomial would cost a tiny array a change of thread. It would cost a medium one too, where
    the formula around it `is_light`: so short that XLA would else keep its loop on one thread.
    """
    if x.dtype != np.float32:
        return plain(x)
    return _choice_p.bind(x, tuned=tuned, plain=plain, splits=True, is_light=is_light)


def _hint(on_cpu: Formula, splits: bool) -> Formula:
    """The identity, written as `on_cpu` to steer XLA's fusion there."""
    identity = jax.custom_jvp(
        lambda y: _choice_p.bind(y, tuned=on_cpu, plain=_unchanged, splits=splits)
    )
    identity.defjvps(lambda tangent, *_: tangent)
    return identity


def bounded(extremum: Callable[[Any, Any], Array], bound: float) -> Formula:
    """`extremum(x, bound)`, in a form that a reduction takes in, NaN included. It has no slope.

    Before JAX 0.12.1, a minimum or maximum in XLA's library for reductions gives its second operand
    where either is NaN. Without the barrier, XLA would move the bound there.
    """

    def plain(x: Array) -> Array:
        return extremum(x, np.asarray(bound, x.dtype))

    def bound_first(x: Array) -> Array:
        return extremum(lax.optimization_barrier(np.asarray(bound, x.dtype)), x)

    return lambda x: _choice_p.bind(x, tuned=bound_first, plain=plain, splits=True)


def _round_to_own_width(y: Array) -> Array:
    width = np.finfo(y.dtype)
    return lax.reduce_precision(y, width.nexp, width.nmant)


def _through_memory(y: Array) -> Array:
    return unfused(lax.optimization_barrier, y)  # JAX would skip a call that does nothing.


def _unchanged(y: Array) -> Array:
    return y


in_one_loop = _hint(_round_to_own_width, splits=True)
"""Its argument, whose formula a reduction that follows it will not break up.

On a CPU, XLA hands a reduction to a library, with as much of its operand's formula as that library
knows, and stores every value on the border. Its maximum can also lose a NaN: see `bounded`.
"""

stored = _hint(_through_memory, splits=False)
"""Its argument, computed once. XLA would repeat its formula for each reader, and each offset."""


def _plain(x: Array, *, plain: Formula, **_: Any) -> Array:
    return plain(x)


def _tuned(x: Array, *, tuned: Formula, **_: Any) -> Array:
    return tuned(x)


def _on_cpu(
    x: Any, *, on_one_device: bool, splits: bool, is_light: bool = False, **_: Any
) -> Callable[..., Array]:
    """`splits` says whether the compiler can split the tuned formula over a mesh."""
    largest_plain = _MEDIUM if is_light else _SMALL
    is_small = isinstance(x.size, int) and x.size <= largest_plain  # A symbolic size may be large.
    return _tuned if (splits or on_one_device) and not is_small else _plain


_choice_p.def_impl(_plain)
_choice_p.def_abstract_eval(lambda x, **_: x)
batching.defvectorized(_choice_p)
lower_by_platform(_choice_p, _plain, _on_cpu)
