"""All that an adapter or a checker may use of the bridge, beside `custom_op` itself."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._bridge.definition import naming
from jaxops._bridge.derivatives import MissingRuleError
from jaxops._bridge.layout import call_infer
from jaxops._bridge.op import CustomOp, custom_op
from jaxops._bridge.options import on_host
from jaxops._bridge.saved import PrivateState
from jaxops._core.dtypes import is_key

__all__ = [
    "MissingRuleError",
    "PrivateState",
    "adapter_op",
    "call_infer",
    "naming",
    "on_host",
    "one_key",
]


def adapter_op(forward: Callable[..., Any], /, *, remedy: str, **options: Any) -> CustomOp:
    """`custom_op` for users who cannot add a rule: `remedy` says what to do about a missing one."""
    op = custom_op(forward, **options)
    op._definition.remedy = remedy
    return op


def one_key(key: Any) -> jax.Array:
    """A typed PRNG key, from one of either style."""
    if isinstance(key, jax.Array | np.ndarray) and key.dtype == np.uint32 and key.ndim == 1:
        key = jax.random.wrap_key_data(jnp.asarray(key))
    if not (isinstance(key, jax.Array) and is_key(key.dtype) and key.shape == ()):
        raise TypeError(
            f"key={key!r} is not one PRNG key. "
            "Pass one JAX key, such as jax.random.key(0); for several keys, use jax.vmap."
        )
    return key
