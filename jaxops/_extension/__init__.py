"""All that an adapter or a checker may use of the bridge, beside `custom_op` itself."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._bridge import plan
from jaxops._bridge.declare.definition import naming
from jaxops._bridge.declare.layout import call_infer
from jaxops._bridge.declare.op import CustomOp, custom_op
from jaxops._bridge.declare.options import parse_dtype
from jaxops._bridge.objects import PrivateState
from jaxops._bridge.trace.autodiff import MissingRuleError
from jaxops._core.dtypes import is_key
from jaxops._extension.declared import implicit_residual, linear_leaves

__all__ = [
    "MissingRuleError",
    "PrivateState",
    "adapter_op",
    "call_infer",
    "implicit_residual",
    "linear_leaves",
    "naming",
    "on_host",
    "one_key",
]


def adapter_op(forward: Callable[..., Any], /, *, remedy: str, **options: Any) -> CustomOp:
    """`custom_op` for users who cannot add a rule: `remedy` says what to do about a missing one."""
    op = custom_op(forward, **options)
    op._definition.remedy = remedy
    return op


def on_host(dtype: np.dtype, host_dtype: Any) -> np.dtype:
    """The dtype in which an op with the option `host_dtype` sees an array of `dtype`."""
    return plan.on_host(dtype, parse_dtype("host_dtype", host_dtype))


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
