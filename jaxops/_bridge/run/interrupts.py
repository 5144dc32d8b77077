"""Ctrl-C. Python tells only the main thread, and XLA turns any exception into one of its own."""

import atexit
import contextlib
import inspect
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

_GRACE_SECONDS = 0.5
"""A batch that fails spoils the results that are queued behind it, so a short one may finish."""
_TOOL = 4
"""An id for `sys.monitoring` that Python reserves for no kind of tool."""

current: list[float] = []
"""A batch keeps the list that was here when it began. Ctrl-C adds the time at which to stop."""
has_happened = False

_sockets: list[socket.socket] = []


class _Waited(threading.local):
    stop: list[float] | None = None


_waited = _Waited()


def for_batch() -> list[float]:
    return _waited.stop or current


def after_waiting(stop: list[float], fn: Callable[..., Any], *args: Any) -> Any:
    """`fn(*args)`, for a batch that began with `stop`, and then waited for a lock or a thread."""
    outer, _waited.stop = _waited.stop, stop
    try:
        return fn(*args)
    finally:
        _waited.stop = outer


def check(stop: list[float]) -> None:
    if stop and time.monotonic() >= stop[0]:
        raise KeyboardInterrupt


def stop_batches(after: float) -> None:
    """Stop the batches that are running now, and no later ones."""
    global current, has_happened
    running, current, has_happened = current, [], True
    running.append(time.monotonic() + after)


def listen() -> None:
    """Hear of Ctrl-C even while the main thread waits inside XLA, where no handler would run."""
    if _sockets or threading.current_thread() is not threading.main_thread():
        return
    _sockets.extend(socket.socketpair())
    reader, writer = _sockets
    atexit.register(lambda: [end.detach() for end in _sockets])  # They last as long as the process.
    writer.setblocking(False)
    previous = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
    if previous != -1:  # An event loop has it.
        signal.set_wakeup_fd(previous)
        return
    threading.Thread(target=_relay, args=(reader,), name="jaxops-ctrl-c", daemon=True).start()


def _relay(reader: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while numbers := reader.recv(64):
            is_default = signal.getsignal(signal.SIGINT) is signal.default_int_handler
            if signal.SIGINT in numbers and is_default:
                stop_batches(after=_GRACE_SECONDS)


def raise_in_caller() -> None:
    """Raise `KeyboardInterrupt` in the code that ran this program, as soon as that resumes.

    An exception from a trace function replaces the one under way, and ends the tracing.
    """
    if threading.current_thread() is not threading.main_thread():
        _handle_signals_at_next_error()
        return
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("jax", "jaxops"):
        frame = frame.f_back
    if frame is not None:
        frame.f_trace, frame.f_trace_opcodes = _interrupt, True
        sys.settrace(lambda *_: None)


def _handle_signals_at_next_error() -> None:
    """Have Python's own `KeyboardInterrupt` replace the error that XLA gives the main thread.

    Python handles a signal when it next enters a function, which may be after `except` has been
    passed by. Watching for errors makes it enter one first.
    """
    monitoring = sys.monitoring

    def on_error(*_: Any) -> None:
        if threading.current_thread() is threading.main_thread():
            monitoring.set_events(_TOOL, 0)
            monitoring.free_tool_id(_TOOL)

    with contextlib.suppress(ValueError):  # The id is taken, perhaps by an earlier call.
        monitoring.use_tool_id(_TOOL, "jaxops")
        monitoring.register_callback(_TOOL, monitoring.events.RAISE, on_error)
        monitoring.set_events(_TOOL, monitoring.events.RAISE)


def _interrupt(*_: Any) -> NoReturn:
    raise KeyboardInterrupt
