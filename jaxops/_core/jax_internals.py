"""Every use of JAX that its documentation does not promise.

Each is looked up, not imported. Where one is missing, its user takes a slower, public path.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.ad_checkpoint
import numpy as np
from jax.extend import core
from jax.interpreters import mlir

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
_make_cpu_client = _find("jaxlib.xla_client", "make_cpu_client")
_emit_python_callback = _find("jax.interpreters.mlir", "emit_python_callback")
_eval_context = _find("jax.core", "eval_context")
_wrap_init = _find("jax.extend.linear_util", "wrap_init")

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


def on_recomputation(primitive: Any, both_runs: Callable[..., Any]) -> None:
    """Where `jax.checkpoint` would run an equation twice, let `both_runs(**params)` replace it.

    It returns `None`, or two functions. The first has further results, which the second takes as
    further arguments.
    """

    def as_equation(fn: Any, equation: Any, operands: list[Any]) -> Any:
        with equation.ctx.manager:
            (call,) = jax.make_jaxpr(jax.jit(fn))(*(x.aval for x in operands)).eqns
        outvars = [*equation.outvars, *call.outvars[len(equation.outvars) :]]
        return call.replace(invars=operands, outvars=outvars, source_info=equation.source_info)

    def split(saveable: Any, unknown: Any, is_there: Any, equation: Any) -> Any:
        operands, count = list(equation.invars), len(equation.outvars)
        pairs = zip(operands, is_there, strict=True)
        residuals = [x for x, there in pairs if isinstance(x, core.Var) and not there]
        if any(unknown):
            return None, equation, [True] * count, [True] * count, residuals
        policy = saveable(primitive, *(x.aval for x in operands), **equation.params)
        if policy and policy is not jax.ad_checkpoint.Recompute:
            return equation, None, [False] * count, [False] * count, []
        first = second = equation
        if runs := both_runs(**equation.params):
            first = as_equation(runs[0], equation, operands)
            second = as_equation(runs[1], equation, operands + first.outvars[count:])
        return first, second, [False] * count, [True] * count, residuals + first.outvars[count:]

    if (rules := _find(_PARTIAL_EVAL, "partial_eval_jaxpr_custom_rules")) is not None:
        rules[primitive] = split


def is_live(tracer: Any) -> bool:
    """Whether the transformation that made `tracer` is still under way."""
    return getattr(getattr(tracer, "_trace", None), "is_valid", lambda: True)()


@functools.cache
def private_cpu_device(purpose: Hashable) -> Any:
    """A device whose programs run at once, whatever other devices have queued, or `None`.

    Each purpose has its own. It is there even where `JAX_PLATFORMS` leaves out the CPU.
    """
    try:
        return _make_cpu_client(asynchronous=False, num_devices=1).devices()[0]
    except TypeError:
        return None


def switch(setting: Any) -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
    """Functions that enter `setting(value)`, and leave it given what the first returned.

    They take a quarter of the time that `with` does.
    """
    state = getattr(setting, "_obj", setting)
    if hasattr(state, "swap_local") and hasattr(state, "set_local"):
        return state.swap_local, state.set_local

    def enter(value: Any) -> contextlib.ExitStack:
        (stack := contextlib.ExitStack()).enter_context(setting(value))
        return stack

    return enter, contextlib.ExitStack.close


def device_count(ctx: Any) -> int | None:
    """How many devices share the program being lowered, or `None` inside `shard_map`."""
    return getattr(getattr(ctx.module_context, "axis_context", None), "num_devices", None)


@contextlib.contextmanager
def named_location(ctx: Any, name: str) -> Iterator[Any]:
    """Give the operations that a lowering rule emits a name. Yields the context to emit them in."""
    location = _find("jax.extend.mlir.ir", "Location")
    stack: Any = getattr(ctx, "name_stack", None)
    if location is None or not hasattr(stack, "extend"):
        yield ctx
        return
    with location.name(str(stack := stack.extend(name)), location.current):
        yield ctx.replace(name_stack=stack)


def is_exporting(ctx: Any) -> bool:
    return getattr(getattr(ctx.module_context, "lowering_parameters", None), "for_export", False)


def can_keep_alive(ctx: Any) -> bool:
    return hasattr(ctx.module_context, "add_keepalive")


def keep_alive(ctx: Any, thing: Any) -> None:
    """Tie the life of `thing` to the program being lowered."""
    ctx.module_context.add_keepalive(thing)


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


def has_python_callback(ctx: Any, mesh: Any) -> bool:
    """An accelerator's program on several devices needs annotations that only JAX can make."""
    platforms = tuple(getattr(ctx.module_context, "platforms", ()))
    is_alone = mesh.empty and device_count(ctx) == 1 and platforms in (("cuda",), ("rocm",))
    return _emit_python_callback is not None and (platforms == ("cpu",) or is_alone)


def python_callback(fn: Callable[..., Any], like: Sequence[Any], *operands: jax.Array) -> Any:
    """`fn` of NumPy arrays, on each device. It has no rules: use it inside a lowering rule."""
    types = tuple(jax.core.ShapedArray(y.shape, y.dtype) for y in like)
    return _python_callback_p.bind(*operands, fn=fn, like=types, lifetime=cache_lifetime())


def _lower_python_callback(ctx: Any, *operands: Any, fn: Any, **_: Any) -> Any:
    types = ctx.avals_in, ctx.avals_out
    options = {"has_side_effect": False, "returns_token": False}
    return _emit_python_callback(ctx, fn, None, list(operands), *types, **options)[0]


_python_callback_p = core.Primitive("jaxops_python_callback")
_python_callback_p.multiple_results = True
_python_callback_p.def_abstract_eval(lambda *operands, like, **_: like)
mlir.register_lowering(_python_callback_p, _lower_python_callback, cacheable=False)


def with_rewritten_rule(
    name: str, value: Any, rewrite: Callable[[Any], Any], run: Callable[[Callable[[], Any]], Any]
) -> Any:
    """An equation's parameter. If it is a custom derivative's rule, its work is rewritten."""
    is_rule = name in ("jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd") and hasattr(value, "call_wrapped")
    if not (is_rule and _wrap_init):
        return value

    def rule(*args: Any) -> Any:
        if name == "bwd":
            return run(lambda: value.call_wrapped(*args))
        jaxpr, *rest = value.call_wrapped(*args)
        return rewrite(jaxpr), *rest

    return _wrap_init(rule, debug_info=value.debug_info)
