"""What the operator families share: taking arguments, working precision and broadcasting."""

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core.jax_internals import not_inlined


def compiled[F: Callable[..., Any]](*static: str, inline: bool = False) -> Callable[[F], F]:
    """`jax.jit` for a public operator, so that an eager call is one kernel.

    Given an unknown keyword that is not an array, `jax.jit` alone would advise making it static.
    """

    def decorate(fn: F) -> F:
        jitted = jax.jit(fn, static_argnames=static, inline=inline)
        parameters = inspect.signature(fn).parameters

        @functools.wraps(fn)
        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                return jitted(*args, **kwargs)
            except TypeError:
                if unknown := [word for word in kwargs if word not in parameters]:
                    raise TypeError(
                        f"{fn.__name__}() got an unexpected keyword argument {unknown[0]!r}. "
                        f"Its parameters are: {', '.join(parameters)}."
                    ) from None
                raise

        vars(call).update(lower=jitted.lower, trace=jitted.trace, eval_shape=jitted.eval_shape)
        return cast(F, call)

    return decorate


def unfused(fn: Callable[..., Any], *arrays: Any) -> Any:
    """`fn(*arrays)`, which XLA neither fuses nor merges with its surroundings."""
    return not_inlined(jax.jit(lambda *arrays: fn(*arrays))(*arrays))


def as_array(op: str, name: str, x: Any, *, real: bool = True) -> Array:
    is_number = isinstance(x, Array | np.ndarray | np.generic | int | float | complex)
    if not (is_number or hasattr(x, "__jax_array__")):  # Such as a Flax variable.
        raise TypeError(f"{op}: `{name}` is a {type(x).__name__}. Pass an array or a number.")
    x = jnp.asarray(x)
    if real and jnp.iscomplexobj(x):
        raise TypeError(f"{op}: `{name}` is complex, and {op} is defined for real numbers only.")
    return x


def is_float(x: Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def as_float(x: Array) -> Array:
    """Integers and booleans become the floating type that `jax.numpy` would choose."""
    if is_float(x):
        return x
    return typed_like(x, x, np.float64 if x.dtype.itemsize == 8 else np.float32)


def working_dtype(x: Array) -> np.dtype:
    """Half precision is computed, and summed, in float32."""
    return np.dtype(np.float32) if is_float(x) and x.dtype.itemsize < 4 else x.dtype


def convert(x: Array, dtype: Any) -> Array:
    """`astype` that leaves a Python scalar's weak type alone where it can."""
    return x if x.dtype == dtype else lax.convert_element_type(x, dtype)


def typed_like(y: Array, x: Array, dtype: Any = None) -> Array:
    """`y` in `dtype` or that of `x`, and as weakly typed: a Python scalar's result yields too."""
    dtype = np.dtype(dtype or x.dtype)
    if jax.typeof(x).weak_type:
        return lax.convert_element_type_p.bind(y, new_dtype=dtype, weak_type=True, sharding=None)
    return lax.convert_element_type(y, dtype)


def widen(x: Array) -> Array:
    return convert(x, working_dtype(x))


def promote_rank(y: Array, x: Array) -> Array:
    return lax.expand_dims(y, range(x.ndim - y.ndim)) if 0 < y.ndim < x.ndim else y


def broadcast_argument(op: str, name: str, y: Array, x: Array, remedy: str = "") -> Array:
    """`y` as a scalar or with the rank of `x`, to which it must broadcast."""
    trailing = zip(reversed(y.shape), reversed(x.shape), strict=False)
    if y.ndim > x.ndim or any(size not in (1, full) for size, full in trailing):
        raise ValueError(
            f"{op}: `{name}` has shape {y.shape}, which does not broadcast to the input's, "
            f"{x.shape}. {remedy or 'Pass a number, or an array that does.'}"
        )
    return _aligned(promote_rank(y, x), x)


def along_axis(op: str, name: str, vector: Array, x: Array, axis: int) -> Array:
    """A vector, or a single number, placed along one axis of `x`."""
    try:
        axis = range(x.ndim)[operator.index(axis)]
    except (TypeError, IndexError):
        raise ValueError(
            f"{op}: `axis` is {axis!r}, but the input has shape {x.shape}. Name one of its axes."
        ) from None
    if vector.shape not in ((), (1,), (x.shape[axis],)):
        raise ValueError(
            f"{op}: `{name}` has shape {vector.shape}, but axis {axis} of the input has size "
            f"{x.shape[axis]}. Pass a vector of that length, or change `axis`."
        )
    others = [other for other in range(x.ndim) if other != axis]
    return _aligned(lax.expand_dims(vector, others) if vector.ndim else vector, x)


def _aligned(y: Array, x: Array) -> Array:
    """On an explicit mesh, split `y` only as `x` is, so that the result has the type of `x`."""
    sharding = jax.typeof(y).sharding
    pairs = zip(sharding.spec.partitions, jax.typeof(x).sharding.spec.partitions, strict=False)
    kept = tuple(own if own == wanted else None for own, wanted in pairs)
    if kept == sharding.spec.partitions:
        return y
    return jax.reshard(y, sharding.update(spec=sharding.spec.update(partitions=kept)))


def sum_to(gradient: Array, like: Any) -> Array:
    """Undo the broadcast of an argument whose type is `like`."""
    if not like.ndim:
        return convert(jnp.sum(gradient), like.dtype)
    axes = tuple(axis for axis, size in enumerate(like.shape) if size != gradient.shape[axis])
    return shard_like(convert(jnp.sum(gradient, axes, keepdims=True), like.dtype), like)


def shard_like(x: Array, like: Any) -> Array:
    """On an explicit mesh, a gradient must be sharded as its input is."""
    if jax.typeof(x).sharding.spec == like.sharding.spec:
        return x
    return jax.reshard(x, jax.typeof(x).sharding.update(spec=like.sharding.spec))
