"""Elementary functions for the activations, as fast as their error bound allows.

The coefficients are minimax fits for float32. Float64 takes the library's functions. Polynomials
are evaluated in pairs of terms: one long chain would leave the CPU waiting on each step.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._ops.tuning import tuned_or_plain, with_rule

_LN2 = math.log(2)
# (2**f - 1) / f on [-1/2, 1/2]: for 2**f to 0.8 eps, and for 2**f - 1 to 3.7 eps.
_EXP2 = (0.693146978, 0.240222421, 0.0555073374, 0.00967151262, 0.00132647279)
_EXP2M1 = (0.693147144, 0.240223513, 0.0555050021, 0.00966624542, 0.00133335386)
# log1p(x) / x on [0, 1], as a ratio, to 0.2 eps.
_LOG1P_ABOVE = (1.0, 0.869514981, 0.124638409)
_LOG1P_BELOW = (1.0, 1.3695136, 0.476089397, 0.0313522674)
# The normal tail over exp(-a**2 / 2) on [0, 13.5], as a ratio, to 0.4 eps of gelu's scale.
_TAIL_ABOVE = (0.5, 0.337934997, 0.105943955, 0.0138900828)
_TAIL_BELOW = (1.0, 1.47375277, 0.88779579, 0.265120969, 0.0348310425)


class Reach(NamedTuple):
    """Where `exp(x)` stops mattering. Arguments are clamped here, which makes the limits exact."""

    zero: float
    """Within 0.3 of this it is exactly 0."""
    dominant: float
    """From here on, adding a few times `x` does not change it."""
    infinite: float


def reach(x: Array) -> Reach:
    return Reach(-87.35, 21.5, 89.0) if x.dtype == np.float32 else Reach(-750.0, 43.0, 710.0)


def clamp(x: Array, low: ArrayLike, high: ArrayLike) -> Array:
    return jnp.minimum(jnp.maximum(x, low), high)


def sign(x: Array) -> Array:
    """The slope of `|x|`. It is 0 at NaN, so that a zero cotangent there stays zero."""
    return jnp.where(jnp.isnan(x), 0, jnp.sign(x))


def _polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    pairs = [coefficients[i : i + 2] for i in range(0, len(coefficients), 2)]
    *terms, total = [pair[0] + pair[1] * x if len(pair) == 2 else pair[0] for pair in pairs]
    for term in reversed(terms):
        total = total * (x * x) + term
    return jnp.asarray(total)


def _reduce(x: Array) -> tuple[Array, Array]:
    """`s`, a power of two, and a small `r`, with `exp(x) = 2 * s * exp(r)`."""
    whole = lax.round(x * (1 / _LN2), lax.RoundingMethod.TO_NEAREST_EVEN)
    # In the sum's lowest bits is the biased exponent, less one so that 2**128 has a form too.
    bits = lax.bitcast_convert_type(whole + (1.5 * 2**23 + 126), np.int32)
    return lax.bitcast_convert_type(bits << 23, np.float32), x - whole * _LN2


def _doubled_in_base_e(coefficients: Sequence[float]) -> list[float]:
    return [2 * c / _LN2 ** (i + 1) for i, c in enumerate(coefficients)]


def _exp(x: Array) -> Array:
    scale, r = _reduce(x)
    return scale * _polynomial(r, [2, *_doubled_in_base_e(_EXP2)])


def _plain_exp(x: Array) -> Array:
    return jnp.where(x < reach(x).zero + 0.3, 0, lax.exp(x))


def exp_within(x: Array) -> Array:
    """`exp(x)`, for `x` within its `reach`."""
    return tuned_or_plain(_exp, _plain_exp, x, lambda tangent, result, _: result * tangent)


def _exp_underflowing(x: Array) -> Array:
    return _exp(jnp.maximum(x, reach(x).zero))


def exp_underflowing(x: Array) -> Array:
    """`exp(x)`, for any `x` up to its `reach`. It has no slope, and its plain form no clamp."""
    return tuned_or_plain(_exp_underflowing, lax.exp, x)


def _exp_negated(x: Array) -> Array:
    return _exp(-clamp(x, -reach(x).infinite, -reach(x).zero))


def exp_negated(x: Array) -> Array:
    """`exp(-x)`, for any `x`. It has no slope, and its plain form no clamp."""
    return tuned_or_plain(_exp_negated, _plain_exp_negated, x)


def _plain_exp_negated(x: Array) -> Array:
    return lax.exp(-x)


def _expm1(x: Array) -> Array:
    scale, r = _reduce(jnp.maximum(x, reach(x).zero))
    return (scale * r) * _polynomial(r, _doubled_in_base_e(_EXP2M1)) + (2 * scale - 1)


def negative_part(x: Array) -> Array:
    """`min(x, 0)`. Unlike a clamp, this keeps its whole slope at 0, for higher orders."""
    return with_rule(
        lambda x: lax.min(x, np.zeros((), x.dtype)),
        x,
        lambda tangent, _, x: jnp.where(x > 0, 0, tangent),
    )


def exp_negative(x: Array) -> Array:
    """`exp(min(x, 0))`."""
    return exp_within(jnp.maximum(negative_part(x), reach(x).zero))


def expm1_negative(x: Array) -> Array:
    """`expm1(x)`, for `x` up to 0."""
    return tuned_or_plain(_expm1, lax.expm1, x, lambda tangent, _, x: exp_negative(x) * tangent)


def _log1p_exp(x: Array) -> Array:
    small = _exp_underflowing(x)
    # XLA counts a division as costly, and so will not repeat all this along a broadcast.
    return small * _polynomial(small, _LOG1P_ABOVE) / _polynomial(small, _LOG1P_BELOW)


def _plain_log1p_exp(x: Array) -> Array:
    return lax.log1p(lax.exp(x))


def log1p_exp_negative(x: Array) -> Array:
    """`log1p(exp(x))`, for `x` up to 0."""
    return tuned_or_plain(_log1p_exp, _plain_log1p_exp, x)


def _sigmoid(x: Array) -> Array:
    odds = _exp(clamp(x, reach(x).zero, reach(x).dominant))
    return odds / (1 + odds)


def sigmoid(x: Array) -> Array:
    def rule(tangent: Array, result: Array, x: Array) -> Array:
        return result * sigmoid(-x) * tangent

    return tuned_or_plain(_sigmoid, lax.logistic, x, rule)


def quotient(a: Array, b: Array) -> Array:
    """`a / b`. JAX's own derivative in `b` squares it, and overflows, so a factor of 1 has that."""
    one = with_rule(jnp.ones_like, b, lambda tangent, one, b: -one * quotient(tangent, b))
    return a / lax.stop_gradient(b) * one


def _bell(a: Array) -> Array:
    return exp_within(-0.5 * a * a)


def _tail_over_bell(a: Array) -> Array:
    return _polynomial(a, _TAIL_ABOVE) / _polynomial(a, _TAIL_BELOW)


def normal_tail(a: Array) -> Array:
    """The standard normal's mass above `a`, for `a` from 0 to where its density underflows."""
    if a.dtype != np.float32:
        return 0.5 * lax.erfc(a * math.sqrt(0.5))
    return _bell(a) * _tail_over_bell(a)


def _normal_tail_slope(a: Array) -> Array:
    if a.dtype != np.float32:
        return normal_tail(a) - _bell(a) * a * (2 * math.pi) ** -0.5
    return _bell(a) * (_tail_over_bell(a) - a * (2 * math.pi) ** -0.5)


def normal_tail_slope(a: Array) -> Array:
    """The slope of `a * normal_tail(a)`."""
    return with_rule(
        _normal_tail_slope,
        a,
        lambda tangent, _, a: tangent * (_bell(a) * (a * a - 2) * (2 * math.pi) ** -0.5),
    )
