"""Elementary functions for the activations, as fast as their error bound allows.

The coefficients are minimax fits for float32. Float64 takes the library's functions.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# (2**f - 1) / f on [-1/2, 1/2], to 3.7 eps.
_EXP2 = (0.693147144, 0.240223513, 0.0555050021, 0.00966624542, 0.00133335386)
# log1p(x) / x on [0, 1], to 1.7 eps.
_LOG1P = (0.999999806, -0.499974054, 0.332754805, -0.244954676)
_LOG1P += (0.177452552, -0.107681913, 0.0440897754, -0.00853924931)
# The normal tail over exp(-a**2 / 2) on [0, 13.5], as a ratio, to 0.4 eps of gelu's scale.
_TAIL_ABOVE = (0.5, 0.337934997, 0.105943955, 0.0138900828)
_TAIL_BELOW = (1.0, 1.47375277, 0.88779579, 0.265120969, 0.0348310425)

# Adding this leaves the nearest integer, plus the exponent's bias, in the lowest bits.
_ROUNDER = 1.5 * 2**23 + 127


def underflow(x: Array) -> float:
    """`decay` is exactly 0 within 0.3 of this, and must not be asked for more."""
    return 88.0 if x.dtype == np.float32 else 750.0


def _polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    total = coefficients[-1] * x + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = total * x + coefficient
    return total


def _decay_parts(a: Array) -> tuple[Array, Array]:
    """A power of two `s` and a small `q` with `exp(-a) = s * q + s`.

    The range reduction is one step, so the error grows with `a`, as the bound allows.
    """
    bits = lax.bitcast_convert_type(a * -math.log2(math.e) + _ROUNDER, np.int32)
    whole = (bits - np.float32(_ROUNDER).view(np.int32)).astype(np.float32)
    fraction = a * -math.log2(math.e) - whole
    return lax.bitcast_convert_type(bits << 23, np.float32), fraction * _polynomial(fraction, _EXP2)


def _on_cpu(fast: Callable[[Array], Array], plain: Callable[[Array], Array], x: Array) -> Array:
    """Accelerators have these functions in hardware."""
    if x.dtype != np.float32:
        return plain(x)
    return lax.platform_dependent(x, cpu=fast, default=plain)


@jax.custom_jvp
def decay(a: Array) -> Array:
    """`exp(-a)`, for `a` from 0 to `underflow`."""

    def fast(a: Array) -> Array:
        scale, rest = _decay_parts(a)
        return scale * rest + scale

    return _on_cpu(fast, lambda a: jnp.where(a > underflow(a) - 0.3, 0, lax.exp(-a)), a)


decay.defjvps(lambda tangent, result, a: -result * tangent)


@jax.custom_jvp
def decay_minus_one(a: Array) -> Array:
    """`expm1(-a)`, for `a` from 0 to `underflow`."""

    def fast(a: Array) -> Array:
        scale, rest = _decay_parts(a)
        return scale * rest + (scale - 1)

    return _on_cpu(fast, lambda a: lax.expm1(-a), a)


decay_minus_one.defjvps(lambda tangent, result, a: -decay(a) * tangent)


def log1p_unit(x: Array) -> Array:
    """`log1p(x)`, for `x` from 0 to 1."""
    return x * _polynomial(x, _LOG1P) if x.dtype == np.float32 else lax.log1p(x)


@jax.custom_jvp
def normal_tail(a: Array) -> tuple[Array, Array]:
    """The standard normal's mass above `a` and its density there, for `a` from 0 to `TAIL_END`."""
    bell = decay(lax.min(0.5 * a * a, lax.full_like(a, underflow(a))))
    if a.dtype == np.float32:
        tail = bell * _polynomial(a, _TAIL_ABOVE) / _polynomial(a, _TAIL_BELOW)
    else:
        tail = 0.5 * lax.erfc(a * math.sqrt(0.5))
    return tail, bell * (2 * math.pi) ** -0.5


@normal_tail.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[tuple[Array, Array], ...]:
    (a,), (tangent,) = primals, tangents
    tail, density = normal_tail(a)
    return (tail, density), (-density * tangent, -a * density * tangent)
