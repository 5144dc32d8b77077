"""The primitive for one crossing to the host: how it runs, batches and lowers."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import batching, mlir
from jax.interpreters import partial_eval as pe

from jaxops._bridge import sharding, transports
from jaxops._bridge.call import Call
from jaxops._bridge.eager import EagerCall
from jaxops._core.primitive import Primitive, vary_alike

host_call_p = Primitive("jaxops_host_call")


def run_now(*operands: Any, call: Call, **_: Any) -> Sequence[jax.Array]:
    shapes = tuple([getattr(x, "shape", ()) for x in operands])
    return call.cached(shapes, EagerCall, call, shapes, host_call_p)(operands)


def _batch(axis: Any, operands: Any, dims: Any, *, call: Call, **_: Any) -> tuple[Any, Any]:
    if all(dim is None for dim in dims):
        return host_call_p(*operands, call=call), [None] * len(call.results)
    from_forward = any(
        dim is not None for slot, dim in zip(call.slots, dims, strict=True) if slot.role != "seed"
    )
    # A ctx describes forward's batch, so an axis that forward did not have is a loop.
    loops = not call.op.options.vectorized or call.rule.numeric
    loops = loops or (call.reads_ctx and not from_forward)
    batched = []
    for slot, x, dim in zip(call.slots, operands, dims, strict=True):
        is_cotangent = slot.role == "seed" and call.rule.kind == "backward"
        if dim is not None:
            batched.append(jnp.moveaxis(x, dim, 0))
        elif is_cotangent and not loops:  # So that `return grad` is the full batch.
            batched.append(batching.broadcast(x, axis.size, 0, axis.explicit_mesh_axis))
        else:
            batched.append(jnp.expand_dims(x, 0))
    summed = tuple((False, *flags) for flags in call.summed)
    call = dataclasses.replace(call, looped=(loops, *call.looped), summed=summed)
    return host_call_p(*vary_alike(batched), call=call), [0] * len(call.results)


def _drop_unused(used: list[bool], *context: Any) -> tuple[list[bool], Any]:
    """A forward pass whose ticket goes unused, as the first under `checkpoint`, saves nothing."""
    eqn = context[-1]  # What comes before it depends on JAX's version.
    call = eqn.params["call"]
    if not any(used):
        return [False] * len(eqn.invars), None
    if call.gives_ticket and not used[-1]:
        params = {**eqn.params, "call": dataclasses.replace(call, gives_ticket=False, wanted=())}
        eqn = eqn.replace(params=params, outvars=eqn.outvars[:-1])
    return [True] * len(eqn.invars), eqn


def _lower(ctx: Any, *operands: Any, call: Call, on_cpu: bool, **_: Any) -> Any:
    if ctx.module_context.lowering_parameters.for_export:
        raise ValueError(
            f"custom op '{call.op.name}' cannot be exported: it runs code that lives in this "
            "process. Export the JAX code around it, or rewrite the op in JAX."
        )
    if sharding.needs_splitting(sharding.mesh_of(ctx.avals_in)):
        bound = functools.partial(host_call_p, call=call)
        return mlir.lower_fun(functools.partial(sharding.on_each_device, call, bound))(
            ctx, *operands
        )
    # On an automatic mesh, only pure_callback runs once rather than once for each device.
    automatic = getattr(ctx.module_context.axis_context, "num_devices", 1) > 1
    # XLA packs numbers that are narrower than a byte, and NumPy does not.
    is_packed = any(jax.dtypes.itemsize_bits(x.dtype) < 8 for x in (*call.operands, *call.results))
    if on_cpu and call.op.options.transport == "auto" and not is_packed:
        if call.rule.is_numba:
            from jaxops._bridge.native import handler  # Imports Numba.

            if (results := handler.lower(ctx, call, *operands)) is not None:
                return results
        if not automatic:
            return transports.lower_through_buffers(ctx, call, *operands)
    return mlir.lower_fun(functools.partial(transports.through_pure_callback, call))(ctx, *operands)


host_call_p.def_impl(run_now)
host_call_p.def_abstract_eval(lambda *avals, call, **_: sharding.result_types(call, avals))
batching.fancy_primitive_batchers[host_call_p] = _batch
pe.dce_rules[host_call_p] = _drop_unused
mlir.register_lowering(host_call_p, functools.partial(_lower, on_cpu=False), cacheable=False)
mlir.register_lowering(host_call_p, functools.partial(_lower, on_cpu=True), "cpu", cacheable=False)
