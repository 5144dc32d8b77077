"""Activations. Each is a value, a slope and what it saves; `elementwise` does the rest.

The smooth rectifiers all satisfy `f(x) - f(-x) = x`, so each is `relu(x)` plus a function of `|x|`
that decays. Clamping `|x|` where that reaches zero gives exact limits and leaves nothing to overflow.
"""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxops._ops import arrays
from jaxops._ops.arrays import compiled
from jaxops._ops.elementary import decay, decay_minus_one, log1p_unit, normal_tail, underflow
from jaxops._ops.elementwise import activation


def _positive_part(x: Array) -> Array:
    return jnp.maximum(x, np.zeros((), x.dtype))


def _magnitude(x: Array, limit: float | None = None) -> Array:
    return jnp.minimum(jnp.abs(x), limit or underflow(x))


def _depth(x: Array) -> Array:
    """How far `x` is below zero. Unlike a clamp, it keeps its slope at zero, for higher orders."""
    return jnp.where(x > 0, 0, jnp.minimum(-x, underflow(x)))


@compiled()
def relu(x: ArrayLike) -> Array:
    """`max(x, 0)`. The slope at 0 is 0. Saves a mask; integers stay integers."""
    return activation(
        "relu", x, value=_positive_part, slope=lambda x: x > 0, saves="slope", keeps_integers=True
    )


@compiled()
def relu6(x: ArrayLike) -> Array:
    """`min(max(x, 0), 6)`. The slope at 0 and at 6 is 0. Saves a mask; integers stay integers."""
    return activation(
        "relu6",
        x,
        value=lambda x: jnp.minimum(_positive_part(x), 6),
        slope=lambda x: (x > 0) & (x < 6),
        saves="slope",
        keeps_integers=True,
    )


@compiled()
def abs(x: ArrayLike) -> Array:
    """`|x|`. The slope at 0 is 0. Saves the input; integers stay integers."""
    return activation("abs", x, value=jnp.abs, slope=jnp.sign, keeps_integers=True)


@compiled()
def sqrt(x: ArrayLike) -> Array:
    """The square root. The slope at 0 is infinite. Saves the output."""
    return activation("sqrt", x, value=jnp.sqrt, slope=lambda y: 0.5 / y, saves="output")


@compiled()
def exp(x: ArrayLike) -> Array:
    """`e ** x`. Saves the output."""
    return activation("exp", x, value=jnp.exp, slope=lambda y: y, saves="output")


@compiled()
def tanh(x: ArrayLike) -> Array:
    """The hyperbolic tangent. Saves the output, and takes the slope from it."""
    return activation("tanh", x, value=jnp.tanh, slope=lambda y: (1 - y) * (1 + y), saves="output")


def _sigmoid(x: Array) -> Array:
    small = decay(_magnitude(x))
    return jnp.where(x >= 0, 1, small) / (1 + small)


@compiled()
def sigmoid(x: ArrayLike) -> Array:
    """`1 / (1 + exp(-x))`. Saves the output, and takes the slope from it."""
    return activation("sigmoid", x, value=_sigmoid, slope=lambda y: y * (1 - y), saves="output")


def _softplus(x: Array) -> Array:
    return _positive_part(x) + log1p_unit(decay(_magnitude(x)))


@compiled()
def softplus(x: ArrayLike) -> Array:
    """`log(1 + exp(x))`. Saves the input."""
    return activation("softplus", x, value=_softplus, slope=_sigmoid)


@compiled()
def log_sigmoid(x: ArrayLike) -> Array:
    """`log(sigmoid(x))`. Saves the input."""
    return activation(
        "log_sigmoid", x, value=lambda x: -_softplus(-x), slope=lambda x: _sigmoid(-x)
    )


@compiled()
def softsign(x: ArrayLike) -> Array:
    """`x / (1 + |x|)`. Saves the input."""

    def value(x: Array) -> Array:
        x = jnp.clip(x, -1e18, 1e18)
        return x / (1 + jnp.abs(x))

    return activation("softsign", x, value=value, slope=lambda x: jnp.square(1 / (1 + jnp.abs(x))))


def _gated(name: str, x: ArrayLike, gate: Callable[[Array], tuple[Array, Array, Array]]) -> Array:
    """`x * cdf(x)` for a symmetric distribution. `gate` gives `a = |x|`, `cdf(-a)` and `a * pdf(a)`."""

    def value(x: Array) -> Array:
        a, tail, _ = gate(x)
        return _positive_part(x) - a * tail

    def slope(x: Array) -> Array:
        _, tail, moment = gate(x)
        return jnp.where(x >= 0, 1 - (tail - moment), tail - moment)

    return activation(name, x, value=value, slope=slope)


def _logistic_gate(a: Array, logit: Array, a_times_rate: Array) -> tuple[Array, Array, Array]:
    small = decay(logit)
    head = 1 / (1 + small)
    tail = small * head
    return a, tail, a_times_rate * tail * head


@compiled()
def silu(x: ArrayLike) -> Array:
    """`x * sigmoid(x)`. Saves the input."""

    def gate(x: Array) -> tuple[Array, Array, Array]:
        a = _magnitude(x)
        return _logistic_gate(a, a, a)

    return _gated("silu", x, gate)


@compiled("approximate")
def gelu(x: ArrayLike, approximate: bool = True) -> Array:
    """`x * Φ(x)`, where Φ is the standard normal's distribution function. Saves the input.

    With `approximate`, as in `jax.nn`, Φ is `(1 + tanh(sqrt(2 / π) * (x + 0.044715 * x**3))) / 2`.
    """
    linear = math.sqrt(8 / math.pi)
    cubic = 0.044715 * linear

    def tanh_gate(x: Array) -> tuple[Array, Array, Array]:
        a = _magnitude(x, 10.03 if x.dtype == np.float32 else 22)  # Where the logit underflows.
        return _logistic_gate(a, a * (linear + cubic * a * a), a * (linear + 3 * cubic * a * a))

    def normal_gate(x: Array) -> tuple[Array, Array, Array]:
        a = _magnitude(x, math.sqrt(2 * underflow(x)) + 0.01)
        tail, density = normal_tail(a)
        return a, tail, a * density

    return _gated("gelu", x, tanh_gate if approximate else normal_gate)


@compiled()
def mish(x: ArrayLike) -> Array:
    """`x * tanh(softplus(x))`. Saves the input."""

    def parts(x: Array) -> tuple[Array, Array, Array, Array]:
        # With exp(x) = p / q, tanh(softplus(x)) is n / (n + 2 * q**2), where n = p * (p + 2 * q).
        small = decay(_magnitude(x))
        p, q = jnp.where(x >= 0, 1, small), jnp.where(x >= 0, small, 1)
        n = p * (p + 2 * q)
        return p, q, n, 1 / (n + 2 * q * q)

    def value(x: Array) -> Array:
        _, _, n, scale = parts(x)
        return jnp.maximum(x, -underflow(x)) * n * scale

    def slope(x: Array) -> Array:
        p, q, n, scale = parts(x)
        x = jnp.clip(x, -underflow(x), underflow(x))
        return (n + 4 * x * p * (p + q) * q * q * scale) * scale

    return activation("mish", x, value=value, slope=slope)


def _elu(x: Array, alpha: ArrayLike) -> Array:
    return jnp.where(x > 0, x, alpha * decay_minus_one(_depth(x)))


def _elu_slope(x: Array, alpha: ArrayLike) -> Array:
    return jnp.where(x > 0, 1, alpha * decay(_depth(x)))


@compiled()
def elu(x: ArrayLike, alpha: ArrayLike = 1.0) -> Array:
    """`x` above 0, else `alpha * (exp(x) - 1)`. The slope at 0 is `alpha`. Saves the input."""
    return activation(
        "elu",
        x,
        value=_elu,
        slope=_elu_slope,
        parameters={"alpha": (alpha, lambda x, _: decay_minus_one(_depth(x)))},
    )


@compiled()
def selu(x: ArrayLike) -> Array:
    """`1.0507 * elu(x, 1.6733)`, whose constants keep unit variance. Saves the input."""
    scale, alpha = 1.0507009873554804934, 1.6732632423543772848
    return activation(
        "selu",
        x,
        value=lambda x: scale * _elu(x, alpha),
        slope=lambda x: scale * _elu_slope(x, alpha),
    )


def _scaled(x: Array, slope: Array) -> Array:
    """`slope * x`, which stays 0 at infinity for a slope of 0."""
    return jnp.where((slope == 0) & jnp.isinf(x), 0, slope * x)


def _leaky(name: str, x: ArrayLike, key: str, negative_slope: ArrayLike) -> Array:
    return activation(
        name,
        x,
        value=lambda x, slope: jnp.where(x > 0, x, _scaled(x, slope)),
        slope=lambda x, slope: jnp.where(x > 0, 1, slope),
        parameters={key: (negative_slope, lambda x, _: jnp.where(x > 0, 0, x))},
    )


@compiled()
def leaky_relu(x: ArrayLike, negative_slope: ArrayLike = 0.01) -> Array:
    """`x` above 0, else `negative_slope * x`. The slope at 0 is `negative_slope`. Saves the input."""
    return _leaky("leaky_relu", x, "negative_slope", negative_slope)


@compiled("axis")
def prelu(x: ArrayLike, alpha: ArrayLike, *, axis: int = 1) -> Array:
    """`leaky_relu` with a learnable slope: one number, or one for each channel along `axis`."""
    x, alpha = arrays.as_array("prelu", "x", x), arrays.as_array("prelu", "alpha", alpha)
    if alpha.shape in ((), (1,)):
        return _leaky("prelu", x, "alpha", alpha.reshape(()))
    return _leaky("prelu", x, "alpha", arrays.along_axis("prelu", "alpha", alpha, x, axis))


@compiled()
def hard_sigmoid(x: ArrayLike, slope: ArrayLike = 1 / 6, offset: ArrayLike = 0.5) -> Array:
    """`clip(slope * x + offset, 0, 1)`. The slope at both corners is 0. Saves the input."""

    # Corners are found before the offset is added: a fused multiply-add would move them.
    def value(x: Array, slope: Array, offset: Array) -> Array:
        rise = _scaled(x, slope)
        return jnp.where(rise <= -offset, 0, jnp.minimum(rise + offset, 1))

    def is_rising(x: Array, slope: Array, offset: Array) -> Array:
        rise = _scaled(x, slope)
        return (rise > -offset) & (rise < 1 - offset)

    return activation(
        "hard_sigmoid",
        x,
        value=value,
        slope=lambda x, slope, offset: jnp.where(is_rising(x, slope, offset), slope, 0),
        parameters={
            "slope": (slope, lambda x, *rest: jnp.where(is_rising(x, *rest), x, 0)),
            "offset": (offset, is_rising),
        },
    )


@compiled()
def hard_swish(x: ArrayLike) -> Array:
    """`x * clip(x + 3, 0, 6) / 6`. The slope is 0 at -3 and 1 at 3. Saves the input."""

    def value(x: Array) -> Array:
        x = jnp.maximum(x, -3)
        return x * jnp.minimum((x + 3) / 6, 1)

    def slope(x: Array) -> Array:
        return jnp.where(x <= -3, 0, jnp.where(x >= 3, 1, x / 3 + 0.5))

    return activation("hard_swish", x, value=value, slope=slope)
