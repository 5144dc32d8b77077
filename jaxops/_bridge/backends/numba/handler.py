"""Compiling a call's handler, registering it with XLA, and lowering to it."""

import ctypes
import dataclasses
import itertools
import math
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numba
import numpy as np
from jax.interpreters import mlir
from numba.core.errors import NumbaError

from jaxops._bridge.backends.base import Request
from jaxops._bridge.backends.callbacks import report
from jaxops._bridge.backends.numba import frame, runtime
from jaxops._bridge.backends.numba.source import NotNativeError, Source, as_bytes
from jaxops._bridge.plan import HANDLE, Plan, Shape
from jaxops._bridge.run.executors import logger
from jaxops._bridge.run.host import Host
from jaxops._bridge.statics import Statics
from jaxops._core import jax_internals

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

    host: Host
    plan: Plan
    statics: Statics
    shapes: list[Shape]


handlers: dict[Hashable, tuple[str, Any]] = {}
"""Compiled handlers. XLA holds their addresses, so none is ever evicted."""


def takes(request: Request) -> bool:
    plan = request.plan
    try:
        _target(request, _source(request))
    except NotNativeError as reason:
        logger.debug("%s: %s pass takes a callback, for %s", plan.name, plan.rule.kind, reason)
        return False
    return jax_internals.keep_alive(request.ctx, None)


def _source(request: Request) -> Source:
    plan = request.plan
    if frame.installed_minor_version() is None:
        raise NotNativeError("a call frame that is not recognised")
    has_state = HANDLE in [x.slot for x in (*plan.operands, *plan.results)]
    if has_state or plan.compute is not None or request.host.executor is not None:
        raise NotNativeError("saved state, differences or an executor, which need Python")
    return Source(plan, request.statics, plan.batch_shape(request.shapes))


def lower(request: Request, operands: Sequence[Any]) -> Sequence[Any]:
    ctx, source, batch = request.ctx, _source(request), request.plan.batch_shape(request.shapes)
    serial = next(_serials)
    lowered = _Lowered(request.host, request.plan, request.statics, request.shapes)
    _lowered[serial] = lowered
    jax_internals.keep_alive(ctx, lowered)
    header = as_bytes(np.array([serial, len(batch), *batch], np.int64))
    data = [header, *source.data]
    avals = [*ctx.avals_in, *map(jax.typeof, data)]
    call = jax.ffi.ffi_lowering(_target(request, source))
    return call(ctx.replace(avals_in=avals), *operands, *map(mlir.ir_constant, data))


def _target(request: Request, source: Source) -> str:
    """The name under which XLA knows the handler, which is compiled on first use."""
    key = (request.plan.rule.fn, source.text, Statics(source.names).key)
    if key not in handlers:
        handlers[key] = _compile(request.plan, source)
    name, handler = handlers[key]
    if handler is None:
        raise NotNativeError(name)
    return name


def _compile(plan: Plan, source: Source) -> tuple[str, Any]:
    """A registered handler and its name, or else `None` and the reason."""
    scope = {**vars(runtime), **source.names, "carray": numba.carray, "fn": plan.rule.fn}
    scope |= {"minor": frame.installed_minor_version(), "rerun": _rerun}
    scope["header_index"] = len(plan.operands)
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
    plan, shapes = lowered.plan, lowered.shapes
    sides = (operands, shapes, plan.operands), (results, plan.result_shapes(shapes), plan.results)
    try:
        lowered.host.runner(plan, shapes)(
            lowered.statics,
            None,
            *[
                _array(buffers, i, shape, x.spec.dtype)
                for buffers, *columns in sides
                for i, (shape, x) in enumerate(zip(*columns, strict=True))
            ],
        )
    except BaseException as error:
        return _error(call_frame, report(plan, error))
    return 0


def _error(call_frame: int, message: str) -> int:
    address = _word(_word(call_frame + frame.FRAME_API) + frame.API_CREATE_ERROR)
    create = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.POINTER(frame.ErrorArguments))(address)
    size = frame.ErrorArguments.code.offset + frame.ErrorArguments.code.size
    text = message.encode(errors="replace")
    return create(frame.ErrorArguments(size, None, text, frame.ERROR_INTERNAL))
