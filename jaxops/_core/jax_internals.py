"""Every use of JAX that its documentation does not promise.

Each is looked up, not imported. Where one is missing, its user takes a slower, public path.
"""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

# The XLA target behind jax.experimental.buffer_callback, whose own wrapper walks two pytrees on
# each call and so doubles the cost of a small one.
_BUFFER_TARGET = "xla_buffer_python_cpu_callback"
_PARTIAL_EVAL = "jax.interpreters.partial_eval"


def _find(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError):
        return None


_batched_device_put = _find("jaxlib.xla_client", "batched_device_put")
_set_xla_metadata = _find("jax.experimental.xla_metadata", "set_xla_metadata")
_find_top_trace = _find("jax.extend.core", "find_top_trace")
_eval_context = _find("jax.core", "eval_context")

_NO_TRACE = None
if _find_top_trace and _eval_context:
    with _eval_context():
        _NO_TRACE = _find_top_trace(())


def is_eager() -> bool:
    """Whether no transformation is known to be under way."""
    return _NO_TRACE is not None and _find_top_trace(()) is _NO_TRACE


def types_of(leaves: Sequence[Any]) -> tuple[Any, ...]:
    """`jax.typeof` of each leaf, in a fraction of its time."""
    try:
        return tuple([leaf.aval for leaf in leaves])
    except AttributeError:
        return tuple(map(jax.typeof, leaves))


def put_uncommitted(aval: Any, sharding: Any, array: np.ndarray) -> jax.Array:
    """`array` on the default device, which is that of `sharding`."""
    if _batched_device_put is None:
        return jax.device_put(array)
    return _batched_device_put(aval, sharding, [array], list(sharding.device_set), False)


def not_inlined(result: Any) -> Any:
    """Ask XLA to keep the jitted call that made `result` apart from its surroundings."""
    return _set_xla_metadata(result, inlineable="false") if _set_xla_metadata else result


def cache_lifetime() -> Any:
    """A parameter for a primitive that lets JAX's caches forget its other parameters.

    JAX caches abstract evaluation by parameters and keeps them alive, unless one is a jaxpr: then
    the entry dies with that jaxpr.
    """
    try:
        return core.Jaxpr((), (), (), (), debug_info=_no_source())
    except (TypeError, AttributeError):
        return jax.make_jaxpr(lambda: ())().jaxpr


@functools.cache
def _no_source() -> Any:
    return core.DebugInfo("jaxops", "lifetime", (), ())


def on_unused_results(primitive: Any, rule: Callable[[list[bool], Any], Any]) -> None:
    """Let `rule(used, equation)` simplify an equation whose results are not all used."""

    def adapted(used: list[bool], *context: Any) -> tuple[list[bool], Any]:
        equation = context[-1]  # What comes before it depends on JAX's version.
        needed = any(used)
        return [needed] * len(equation.invars), rule(used, equation) if needed else None

    if (rules := _find(_PARTIAL_EVAL, "dce_rules")) is not None:
        rules[primitive] = adapted


def device_count(ctx: Any) -> int | None:
    """How many devices share the program being lowered, or `None` inside `shard_map`."""
    return getattr(getattr(ctx.module_context, "axis_context", None), "num_devices", None)


def is_exporting(ctx: Any) -> bool:
    return getattr(getattr(ctx.module_context, "lowering_parameters", None), "for_export", False)


def keep_alive(ctx: Any, thing: Any) -> bool:
    """Tie the life of `thing` to the program being lowered, and say whether that was possible."""
    add = getattr(ctx.module_context, "add_keepalive", None)
    if add is not None:
        add(thing)
    return add is not None


def has_buffer_callback(ctx: Any) -> bool:
    hooks = ("add_host_callback", "host_callbacks")
    return all(hasattr(ctx.module_context, hook) for hook in hooks) and _has_buffer_target()


@functools.cache
def _has_buffer_target() -> bool:
    wrap = _find("jax.experimental.buffer_callback", "buffer_callback")
    if wrap is None:
        return False
    probe = jax.jit(wrap(lambda *_: None, jax.ShapeDtypeStruct((), np.float32)))
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return _BUFFER_TARGET in probe.trace().lower(lowering_platforms=("cpu",)).as_text()


def lower_buffer_callback(ctx: Any, callback: Callable[..., None], *operands: Any) -> Any:
    """Call `callback(context, *operands, *results)` with XLA's own buffers."""
    ctx.module_context.add_host_callback(callback)
    index = np.uint64(len(ctx.module_context.host_callbacks) - 1)
    return jax.ffi.ffi_lowering(_BUFFER_TARGET)(ctx, *operands, index=index)
