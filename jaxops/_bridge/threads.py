"""Which thread runs user code, and when."""

import collections
import contextlib
import logging
import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import jax

logger = logging.getLogger("jaxops")

Rows = Iterable[Sequence[Any]]

# The locks and pools, by id, held by the user code that this thread is inside. XLA may run a nested
# program's callbacks on any thread, so a thread-local could not tell them. JAX compiles a program
# anew for each value of this context, and so each callback knows from the start what it is inside.
enclosing = jax.make_user_context(())

_waits: list[tuple[tuple[int, ...], int]] = []
_waits_lock = threading.Lock()

_WINDOW = 64
"""How many of a batch's elements may be in a pool at once, which bounds their memory."""


class Turns:
    """One op's lock and thread pool."""

    def __init__(self, name: str, thread_safe: bool, pool: ThreadPoolExecutor | None) -> None:
        self._name, self._thread_safe, self._pool = name, thread_safe, pool
        self._locks: dict[int, Any] = {}
        self.side_by_side = thread_safe and pool is not None

    def guard(self, kind: str, fn: Callable[..., Any]) -> Callable[..., Any]:
        """`fn`, to be run in its turn and on its thread, from where the caller now is."""
        name, outer = self._name, enclosing.value
        lock = contextlib.nullcontext() if self._thread_safe else self._free_lock(outer)
        held = [x for x in (None if self._thread_safe else lock, self._pool) if x is not None]
        inner = (*outer, *map(id, held))
        if outer and not self._thread_safe:
            lock = _NestedLock(lock, outer)
        is_logging, debug = logger.isEnabledFor, logging.DEBUG

        def in_turn(*args: Any) -> Any:
            with lock, enclosing(inner):
                if is_logging(debug):
                    thread = threading.current_thread().name
                    logger.debug("%s: %s pass on thread %s", name, kind, thread)
                return fn(*args)

        pool = self._pool
        if pool is None:
            return in_turn

        def in_pool(*args: Any) -> Any:
            if _runs_here(pool, outer):
                return in_turn(*args)
            return pool.submit(in_turn, *args).result()

        return in_pool

    def _free_lock(self, outer: tuple[int, ...]) -> Any:
        """The op's first lock that no enclosing call holds: nested calls take their own turns."""
        depth = 0
        while id(lock := self._locks.setdefault(depth, threading.RLock())) in outer:
            depth += 1
        return lock

    def mapper(self, kind: str) -> Callable[[Callable[..., Any], Rows], Generator[Any]]:
        """A `starmap` for a batch's elements, which runs them side by side if the op allows it."""
        pool, outer = self._pool, enclosing.value

        def starmap(fn: Callable[..., Any], rows: Rows) -> Generator[Any]:
            if pool is not None and self.side_by_side:
                with enclosing(outer):
                    fn = self.guard(kind, fn)
                if not _runs_here(pool, outer):
                    return _windowed_map(pool, fn, rows)
            return (fn(*row) for row in rows)

        return starmap


def _runs_here(pool: ThreadPoolExecutor, outer: tuple[int, ...]) -> bool:
    """Whether to run in place, because waiting for the pool could be waiting for oneself."""
    # No public name tells a pool's threads. A new one is listed only once this lock is released.
    with pool._shutdown_lock:
        if threading.current_thread() in pool._threads:
            return True
    if id(pool) in outer and pool._max_workers == 1:
        raise RuntimeError(
            "the executor's only thread is waiting for this call, which a compiled program made "
            "from another thread. In code that runs on the executor, call the op outside jit."
        )
    return id(pool) in outer


def _windowed_map(pool: ThreadPoolExecutor, fn: Callable[..., Any], rows: Rows) -> Generator[Any]:
    # A worker holds its task a moment after it ends, so arrays travel in a box that gets emptied.
    def task(box: list[Any]) -> None:
        box.append(fn(*box.pop()))

    def oldest() -> Any:
        future, box = pending.popleft()
        future.result()
        return box.pop()

    pending: collections.deque[tuple[Future[None], list[Any]]] = collections.deque()
    try:
        for row in rows:
            box = [row]
            pending.append((pool.submit(task, box), box))
            if len(pending) == _WINDOW:
                yield oldest()
        while pending:
            yield oldest()
    finally:  # After an error, nothing may still be using the program's buffers.
        wait([future for future, _ in pending if not future.cancel()])


class _NestedLock:
    """A lock taken while others are held, which raises where waiting would deadlock."""

    def __init__(self, lock: Any, held: tuple[int, ...]) -> None:
        self._lock, self._wait = lock, (held, id(lock))

    def __enter__(self) -> None:
        if self._lock.acquire(blocking=False):
            return
        with _waits_lock:
            if _would_deadlock(*self._wait):
                raise RuntimeError(
                    "ops that call each other are waiting for each other's turn, on different "
                    "threads. Give them one single-thread `executor`, or set thread_safe=True."
                )
            _waits.append(self._wait)
        try:
            self._lock.acquire()
        finally:
            with _waits_lock:
                _waits.remove(self._wait)

    def __exit__(self, *_: object) -> None:
        self._lock.release()


def _would_deadlock(held: tuple[int, ...], wanted: int) -> bool:
    return wanted in held or any(
        _would_deadlock(held, next_wanted) for holds, next_wanted in _waits if wanted in holds
    )
