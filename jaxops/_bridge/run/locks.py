"""The lock that keeps an op's calls from overlapping, where ops may call ops."""

import threading
from typing import Any

import jax

# The locks and pools, by id, held by the user code that this thread is inside. XLA may run a nested
# program's callbacks on any thread, so a thread-local could not tell them. JAX compiles a program
# anew for each value of this context, and so each callback knows from the start what it is inside.
enclosing = jax.make_user_context(())

_waits: list[tuple[tuple[int, ...], int]] = []
_waits_lock = threading.Lock()


class Locks:
    """One op's locks: one for each depth to which it calls itself."""

    def __init__(self) -> None:
        self._locks: dict[int, Any] = {}

    def inside(self, outer: tuple[int, ...]) -> tuple[int, Any]:
        """The first lock that no enclosing call holds: its id, and what to enter to hold it."""
        depth = 0
        while id(lock := self._locks.setdefault(depth, threading.RLock())) in outer:
            depth += 1
        return id(lock), _NestedLock(lock, outer) if outer else lock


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
                    "ops that call each other are waiting for each other, on different "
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
