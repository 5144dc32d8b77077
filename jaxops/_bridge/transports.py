"""The ways from a compiled program to the host."""

import traceback
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxops._bridge import host, sharding
from jaxops._bridge.call import Call
from jaxops._bridge.layout import Spec
from jaxops._bridge.signature import Shape

# The XLA target behind jax.experimental.buffer_callback, whose own wrapper walks two pytrees on
# each call and so doubles the cost of crossing.
_BUFFER_TARGET = "xla_buffer_python_cpu_callback"


def allocating_runner(call: Call, shapes: Sequence[Shape]) -> Any:
    """A function from operands, on any device, to new NumPy results."""
    run = host.runner(call, shapes)
    result_shapes, dtypes = call.result_shapes(shapes), [spec.dtype for spec in call.results]

    def run_into_new(*operands: Any) -> list[np.ndarray]:
        results = list(map(np.empty, result_shapes, dtypes))
        run(*map(np.asarray, operands), *results)
        return results

    return run_into_new


def through_pure_callback(call: Call, *operands: jax.Array) -> list[jax.Array]:
    """The transport that every platform has."""
    shapes = [x.shape for x in operands]
    run, result_shapes = allocating_runner(call, shapes), call.result_shapes(shapes)

    def callback(*arrays: Any) -> list[np.ndarray]:
        try:
            unpacked = map(_unpack, map(np.asarray, arrays), shapes, call.operands)
            return list(map(_pack, run(*unpacked)))
        except BaseException as error:
            message = report(call, error)
        del arrays, unpacked
        raise RuntimeError(message)

    results = map(jax.ShapeDtypeStruct, result_shapes, [spec.dtype for spec in call.results])
    structs = [jax.eval_shape(_pack, result) for result in results]
    packed = sharding.replicate(jax.pure_callback(callback, structs, *map(_pack, operands)))
    return list(map(_unpack, packed, result_shapes, call.results))


def _pack(x: Any) -> Any:
    """64-bit numbers as pairs of words.

    `jax.enable_x64` holds for one thread, and on any other pure_callback would round them.
    """
    is_wide = x.dtype.itemsize >= (16 if x.dtype.kind == "c" else 8)
    return x.reshape(-1).view(np.uint32) if is_wide else x


def _unpack(x: Any, shape: Shape, spec: Spec) -> Any:
    return x if x.dtype == spec.dtype else x.view(spec.dtype).reshape(shape)


def lower_through_buffers(ctx: Any, call: Call, *operands: Any) -> Any:
    """The CPU's transport, which reads and writes XLA's buffers where they are."""
    run = host.runner(call, [aval.shape for aval in ctx.avals_in])

    def callback(_: Any, *buffers: Any) -> None:
        try:
            return run(*buffers)
        except BaseException as error:
            message = report(call, error)
        del buffers
        raise RuntimeError(message)

    ctx.module_context.add_host_callback(callback)
    index = np.uint64(len(ctx.module_context.host_callbacks) - 1)
    return jax.ffi.ffi_lowering(_BUFFER_TARGET)(ctx, *operands, index=index)


def report(call: Call, error: BaseException) -> str:
    """The text of `error`, which is stripped of its frames: they hold views of XLA's memory."""
    host.explain(call, error)
    text = "".join(traceback.format_exception(error))
    pending: list[BaseException | None] = [error]
    while pending:
        link = pending.pop()
        if link is not None and link.__traceback__ is not None:
            traceback.clear_frames(link.__traceback__)
            link.__traceback__ = None
            pending += [link.__cause__, link.__context__, *getattr(link, "exceptions", ())]
    return f"{call.where} failed.\n{text}"
