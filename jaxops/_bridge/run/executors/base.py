"""The executor that every other builds on: user code runs on the caller's thread."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jaxops._bridge.log import logger
from jaxops._bridge.plan import Plan
from jaxops._bridge.run import interrupts
from jaxops._bridge.run.kernel import Kernel
from jaxops._bridge.run.locks import Locks, enclosing
from jaxops._bridge.run.saved import latest_run
from jaxops._bridge.statics import Statics
from jaxops._core import jax_internals

Rows = Iterable[Sequence[Any]]
"""For each element of a batch, the statics, its state and then its arrays."""
Mapper = Callable[[Statics, Rows, int, Callable[[Any], None]], None]
"""Takes the statics, the rows, their number, and a function to call on each new state, in order."""


class Executor:
    """Where and when one plan's user code runs, for calls from where the caller now is."""

    runs_in_place = True
    """Whether a guarded function may call a kernel itself, rather than through `mapper`."""

    def __init__(self, plan: Plan, pool: Any, locks: Locks | None) -> None:
        self.plan, self.pool, self.outer = plan, pool, enclosing.value
        self.is_thread_safe = locks is None
        self._lock: Any = contextlib.nullcontext()
        self._held: tuple[int, ...] = (id(pool),)
        if locks is not None:
            identity, self._lock = locks.inside(self.outer)
            self._held = (identity, *self._held)

    def guard(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """`fn`, which runs a whole batch, under the op's lock and on its thread."""
        lock, inner = self._lock, (*self.outer, *self._held)
        enter, leave = jax_internals.switch(enclosing)
        name, kind, could_overwrite = self.plan.name, self.plan.rule.kind, not self.plan.reads_ctx
        is_logging, debug = logger.isEnabledFor, logging.DEBUG

        def guarded(*args: Any) -> Any:
            outer, stop = enter(inner), interrupts.current
            try:
                with lock:
                    if is_logging(debug):
                        thread = threading.current_thread().name
                        logger.debug("%s: %s pass on thread %s", name, kind, thread)
                    if could_overwrite:
                        latest_run[0] = []
                    return interrupts.after_waiting(stop, fn, *args) if stop else fn(*args)
            finally:
                leave(outer)

        return guarded

    def mapper(self, kernel: Kernel, statics: Statics | None) -> Mapper:
        """A function that runs `kernel` on each row. `statics` are its own, if known by now."""
        step = kernel.step

        def in_order(statics: Statics, rows: Rows, count: int, done: Any) -> None:
            stop = interrupts.for_batch()
            for row in rows:  # Not `map`, which would take user code's StopIteration for its end.
                if stop:
                    interrupts.check(stop)
                done(step(*row))

        return in_order
