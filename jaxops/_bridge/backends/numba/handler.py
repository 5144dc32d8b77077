"""Compiling a call's handler, registering it with XLA, and lowering to it."""

import ctypes
import dataclasses
import hashlib
import math
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import numba
import numpy as np
from jax.interpreters import mlir
from numba.core.errors import NumbaError

from jaxops._bridge.backends import float_mode
from jaxops._bridge.backends.base import Request
from jaxops._bridge.backends.callbacks import callback
from jaxops._bridge.backends.numba import frame, runtime, source
from jaxops._bridge.backends.numba.source import NotNativeError, Source
from jaxops._bridge.backends.rendezvous import Rendezvous
from jaxops._bridge.log import logger
from jaxops._bridge.plan import HANDLE, Plan, Shape
from jaxops._bridge.run.locks import enclosing
from jaxops._bridge.statics import key_of
from jaxops._core import jax_internals

_HANDLER = f"""
def handler(call_frame):
    if answer_metadata(call_frame, minor):
        return 0
    operands = word(call_frame + frame.FRAME_OPERANDS)
    header = buffer(operands, header_index)[0]
    has_company = word(header + {8 * source.DEVICES}) > 1
    if has_company:
        arrive(call_frame, header)
    memory = np.empty(word(header + {8 * source.SCRATCH_BYTES}), np.uint8)
    scratch, failed = np.int64(memory.ctypes.data), False
    read_mode(scratch)
    set_mode(default_mode)
    try:
        run(operands, word(call_frame + frame.FRAME_RESULTS), header, scratch)
    except Exception:
        failed = True
    set_mode(np.int64(memory.ctypes.data))  # This use also keeps the memory until now.
    return finish(call_frame, header, failed) if failed or has_company else 0
"""


@dataclasses.dataclass
class _Handler:
    key: Hashable
    compiled: Any
    """The function that XLA calls, or else the reason that there is none."""


@dataclasses.dataclass
class _Call:
    """What a compiled program keeps alive, for the parts of a call that need Python."""

    key: Hashable
    plan: Plan
    shapes: list[Shape]
    on_host: Callable[..., None]
    rendezvous: Rendezvous


# Programs hold the numbers under which these are kept. XLA holds a handler's address for good.
handlers: dict[int, _Handler] = {}
_calls: weakref.WeakValueDictionary[int, _Call] = weakref.WeakValueDictionary()
_registering = threading.RLock()
_rounds: dict[int, Any] = {}
"""By call frame. A thread of XLA's loses its Python locals between two callbacks."""


def _number(description: Any, key: Hashable, taken: Mapping[int, Any]) -> int:
    """One that is the same in every process, so that JAX's disk cache finds the program."""
    number = int.from_bytes(hashlib.sha256(repr(description).encode()).digest()[:7])
    while (other := taken.get(number)) is not None and other.key != key:
        number += 1
    return number


def takes(request: Request) -> bool:
    plan = request.plan
    try:
        _target(plan, _source(request))
    except NotNativeError as reason:
        logger.debug("%s: %s pass takes a callback, for %s", plan.name, plan.rule.kind, reason)
        return False
    return jax_internals.can_keep_alive(request.ctx)


def _source(request: Request) -> Source:
    plan = request.plan
    if frame.installed_minor_version() is None:
        raise NotNativeError("a call frame that is not recognised")
    has_state = HANDLE in [x.slot for x in plan.arrays]
    if has_state or plan.compute is not None or request.host.executor is not None:
        raise NotNativeError("saved state, differences or an executor, which need Python")
    return Source(plan, request.statics, request.shapes)


def lower(request: Request, operands: Sequence[Any]) -> Sequence[Any]:
    ctx, plan, code = request.ctx, request.plan, _source(request)
    target, devices = _target(plan, code), request.local_devices
    data = hashlib.sha256(b"".join(x.tobytes() for x in code.data)).digest()
    facts = (target, plan.name, plan.convention, plan.layout, plan.operands, plan.results, plan.tag)
    description = (*facts, data, *(x.shape for x in code.data), *request.shapes, devices)
    key = (description, enclosing.value)
    with _registering:
        number = _number(description, key, _calls)
        if (call := _calls.get(number)) is None:
            on_host = callback(request, on_every_device=False)
            call = _calls[number] = _Call(key, plan, request.shapes, on_host, Rendezvous(devices))
    jax_internals.keep_alive(ctx, call)
    constants = [code.header(number, devices), *code.data]
    avals = [*ctx.avals_in, *map(jax.typeof, constants)]
    emit = jax.ffi.ffi_lowering(target)
    return emit(ctx.replace(avals_in=avals), *operands, *map(mlir.ir_constant, constants))


def _target(plan: Plan, code: Source) -> str:
    """The name under which XLA knows the handler, which is compiled on first use."""
    fn: Any = plan.rule.fn
    function, key = fn.py_func, (fn, code.text, len(plan.operands), key_of(code.names))
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    numbers = [
        x for x in (*cells, *function.__code__.co_consts) if isinstance(x, int | float | str)
    ]
    identity = function.__module__, function.__qualname__, function.__code__.co_code, numbers
    with _registering:
        number = _number((identity, code.text, code.names), key, handlers)
        name = f"jaxops_numba_{number:x}"
        if number not in handlers:
            handlers[number] = _Handler(key, _compile(plan, code, name))
    if isinstance(reason := handlers[number].compiled, str):
        raise NotNativeError(reason)
    return name


def _compile(plan: Plan, code: Source, name: str) -> Any:
    of_address = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int64)
    read_mode, set_mode = (
        ctypes.cast(fn, of_address) for fn in (float_mode.read_mode, float_mode.set_mode)
    )
    scope = {**vars(runtime), **code.names, "carray": numba.carray, "fn": plan.rule.fn}
    scope |= {"minor": frame.installed_minor_version(), "header_index": len(plan.operands)}
    scope |= {"arrive": _arrive, "finish": _finish, "read_mode": read_mode, "set_mode": set_mode}
    scope["default_mode"] = np.frombuffer(float_mode.DEFAULT, np.uint8).ctypes.data
    exec(code.text + _HANDLER, scope)
    try:
        scope["run"] = numba.njit(
            "void(int64, int64, int64, int64)",
            no_cpython_wrapper=True,
            no_cfunc_wrapper=True,
            error_model="numpy",
        )(scope["run"])
    except NumbaError as error:
        return f"code that does not compile natively:\n{error}"
    # The linked code shows a parallel loop in any function that this one calls.
    (linked,) = scope["run"].inspect_llvm().values()
    if "numba_parallel_for" in linked and numba.threading_layer() == "workqueue":
        return "parallel=True on Numba's workqueue, which aborts if two threads enter it"
    handler = numba.cfunc("int64(int64)")(scope["handler"])
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler.ctypes), platform="cpu")
    return handler


def _word(address: int) -> int:
    return ctypes.c_int64.from_address(address).value


def _array(buffers: int, index: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    data = _word(_word(buffers + 8 * index) + frame.BUFFER_DATA)
    memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(data)
    return np.frombuffer(memoryview(memory), dtype).reshape(shape)


@ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)
def _arrive(call_frame: int, header: int) -> None:
    call = _calls.get(_word(header + 8 * source.CALL))
    _rounds[call_frame] = call and call.rendezvous.arrive()[0]


@ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, ctypes.c_bool)
def _finish(call_frame: int, header: int, failed: bool) -> int:
    """Run a failed call again on the host, which can say why, and wait for the other devices."""
    call, round = _calls.get(_word(header + 8 * source.CALL)), _rounds.pop(call_frame, None)
    failure = "a Numba custom op failed. Call it outside jit to see why." if failed else None
    if failed and call is not None:
        try:
            call.on_host(None, *_arrays(call_frame, call))
            failure = None
        except BaseException as error:
            failure = str(error) or repr(error)
    if call is not None and round is not None:
        failure = call.rendezvous.leave(round, failure)
    return _error(call_frame, failure) if failure else 0


def _arrays(call_frame: int, call: _Call) -> list[np.ndarray]:
    plan, shapes = call.plan, call.shapes
    sides: Any = (
        (frame.FRAME_OPERANDS, shapes, plan.operands),
        (frame.FRAME_RESULTS, plan.result_shapes(shapes), plan.results),
    )
    return [
        _array(_word(call_frame + offset), i, shape, x.spec.dtype)
        for offset, *columns in sides
        for i, (shape, x) in enumerate(zip(*columns, strict=True))
    ]


def _error(call_frame: int, message: str) -> int:
    address = _word(_word(call_frame + frame.FRAME_API) + frame.API_CREATE_ERROR)
    create = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.POINTER(frame.ErrorArguments))(address)
    size = frame.ErrorArguments.code.offset + frame.ErrorArguments.code.size
    text = message.encode(errors="replace")
    return create(frame.ErrorArguments(size, None, text, frame.ERROR_INTERNAL))
