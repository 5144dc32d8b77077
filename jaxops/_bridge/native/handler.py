"""Compiling a call's handler, registering it with XLA, and lowering to it."""

import ctypes
import dataclasses
import itertools
import math
import weakref
from typing import Any

import jax
import numba
import numpy as np
from jax.interpreters import mlir
from numba.core.errors import NumbaError

from jaxops._bridge import host, transports
from jaxops._bridge.call import Call
from jaxops._bridge.native import frame, runtime
from jaxops._bridge.native.source import NotNativeError, Source, as_bytes
from jaxops._bridge.statics import Statics
from jaxops._bridge.threads import logger

_HANDLER = """
def handler(call_frame):
    if answer_metadata(call_frame, minor):
        return 0
    try:
        run(word(call_frame + frame.FRAME_OPERANDS), word(call_frame + frame.FRAME_RESULTS))
    except Exception:
        return rerun(call_frame, header_index)
    return 0
"""

_serials = itertools.count()
_lowered: weakref.WeakValueDictionary[int, "_Lowered"] = weakref.WeakValueDictionary()


@dataclasses.dataclass
class _Lowered:
    """What a compiled program keeps alive, to run its call on the host after a failure."""

    call: Call
    shapes: list[tuple[int, ...]]


def lower(ctx: Any, call: Call, *operands: Any) -> Any:
    """The results of a native call, or `None` where the call has to go through a callback."""
    shapes = [aval.shape for aval in ctx.avals_in]
    batch = call.batch_shape(shapes)
    try:
        source = Source(call, batch)
        target = _target(call, source)
    except NotNativeError as reason:
        logger.debug("%s: %s pass takes a callback, for %s", call.op.name, call.rule.kind, reason)
        return None
    serial = next(_serials)
    _lowered[serial] = lowered = _Lowered(call, shapes)
    ctx.module_context.add_keepalive(lowered)
    header = as_bytes(np.array([serial, len(batch), *batch], np.int64))
    data = [header, *source.data]
    avals = [*ctx.avals_in, *map(jax.typeof, data)]
    constants = map(mlir.ir_constant, data)
    return jax.ffi.ffi_lowering(target)(ctx.replace(avals_in=avals), *operands, *constants)


def _target(call: Call, source: Source) -> str:
    """The name under which XLA knows the handler, which is compiled on first use."""
    if frame.installed_minor_version() is None:
        raise NotNativeError("a call frame that is not recognised")
    if call.takes_ticket or call.op.options.executor is not None:
        raise NotNativeError("saved state or an executor, which need Python")
    key = (call.rule.fn, source.text, Statics(source.names))
    if key not in call.op.handlers:
        call.op.handlers[key] = _compile(call, source)
    name, handler = call.op.handlers[key]
    if handler is None:
        raise NotNativeError(name)
    return name


def _compile(call: Call, source: Source) -> tuple[str, Any]:
    """A registered handler and its name, or else `None` and the reason."""
    scope = {**vars(runtime), **source.names, "carray": numba.carray, "fn": call.rule.fn}
    scope |= {"minor": frame.installed_minor_version(), "rerun": _rerun}
    scope["header_index"] = len(call.operands)
    exec(source.text + _HANDLER, scope)
    try:
        scope["run"] = numba.njit(
            "void(int64, int64)",
            no_cpython_wrapper=True,
            no_cfunc_wrapper=True,
            error_model="numpy",
        )(scope["run"])
    except NumbaError as error:
        return f"code that does not compile natively:\n{error}", None
    if scope["fn"].targetoptions.get("parallel") and numba.threading_layer() == "workqueue":
        return "parallel=True on Numba's workqueue, which aborts if two threads enter it", None
    handler = numba.cfunc("int64(int64)")(scope["handler"])
    name = f"jaxops_numba_{next(_serials)}"
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler.ctypes), platform="cpu")
    return name, handler


def _word(address: int) -> int:
    return ctypes.c_int64.from_address(address).value


def _array(buffers: int, index: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    data = _word(_word(buffers + 8 * index) + frame.BUFFER_DATA)
    memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(data)
    return np.frombuffer(memoryview(memory), dtype).reshape(shape)


@ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)
def _rerun(call_frame: int, header_index: int) -> int:
    """Run a failed call again on the host, where its failure can be put in words."""
    operands, results = (
        _word(call_frame + at) for at in (frame.FRAME_OPERANDS, frame.FRAME_RESULTS)
    )
    lowered = _lowered.get(_array(operands, header_index, (), np.dtype(np.int64)).item())
    if lowered is None:
        return _error(call_frame, "a Numba custom op failed. Call it outside jit to see why.")
    call, shapes = lowered.call, lowered.shapes
    sides = (operands, shapes, call.operands), (results, call.result_shapes(shapes), call.results)
    try:
        host.runner(call, shapes)(
            *[
                _array(buffers, i, shape, spec.dtype)
                for buffers, *columns in sides
                for i, (shape, spec) in enumerate(zip(*columns, strict=True))
            ]
        )
    except BaseException as error:
        return _error(call_frame, transports.report(call, error))
    return 0


def _error(call_frame: int, message: str) -> int:
    address = _word(_word(call_frame + frame.FRAME_API) + frame.API_CREATE_ERROR)
    create = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.POINTER(frame.ErrorArguments))(address)
    size = frame.ErrorArguments.code.offset + frame.ErrorArguments.code.size
    text = message.encode(errors="replace")
    return create(frame.ErrorArguments(size, None, text, frame.ERROR_INTERNAL))
