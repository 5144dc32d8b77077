"""Running user code on a `ThreadPoolExecutor`."""

import collections
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

import jax
import numpy as np

from jaxops._bridge.run import interrupts
from jaxops._bridge.run.executors.base import Executor, Mapper, Rows
from jaxops._bridge.run.kernel import Kernel
from jaxops._bridge.statics import Statics

_WINDOW = 64
"""How many of a batch's elements may be in a pool at once, which bounds their memory."""


class OnPool(Executor):
    """Each call, with its whole batch, is one task."""

    def guard(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        guarded = super().guard(fn)

        def on_pool(*args: Any) -> Any:
            if self._would_wait_for_itself():
                return guarded(*args)
            future = self._submit(interrupts.after_waiting, interrupts.current, guarded, *args)
            try:
                return future.result()
            except KeyboardInterrupt:
                interrupts.stop_batches(after=0)
                raise
            finally:  # Nothing may still be using the program's buffers.
                if not (future.done() or future.cancel()):
                    wait([future])

        return on_pool

    def _submit(self, fn: Callable[..., Any], *args: Any) -> Future[Any]:
        """A worker holds its task a moment after it ends, so the arrays go in a box."""
        device = jax.config.jax_default_device

        def task(box: list[Any]) -> Any:
            with jax.default_device(device):
                return fn(*box.pop())

        return self.pool.submit(task, [args])

    def _would_wait_for_itself(self) -> bool:
        pool = self.pool
        # No public name tells a pool's threads. A new one is listed when this lock is released.
        with pool._shutdown_lock:
            if threading.current_thread() in pool._threads:
                return True
        if id(pool) in self.outer and pool._max_workers == 1:
            raise RuntimeError(
                "the executor's only thread is waiting for this call, which a compiled program "
                "made from another thread. In code that runs on the executor, call the op outside "
                "jit."
            )
        return id(pool) in self.outer


class SideBySide(OnPool):
    """Each element is a task of its own."""

    runs_in_place = False

    def guard(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        return fn

    def mapper(self, kernel: Kernel, statics: Statics | None) -> Mapper:
        step, in_order = (
            Executor.guard(self, kernel.step),
            Executor.guard(self, super().mapper(kernel, statics)),
        )
        results = self.plan.results
        sums = [i - len(results) for i, y in enumerate(results) if any(y.summed)]

        def side_by_side(statics: Statics, rows: Rows, count: int, done: Any) -> None:
            if self._would_wait_for_itself():
                return in_order(statics, rows, count, done)
            pending: collections.deque[tuple[Future[Any], list[Any]]] = collections.deque()

            stop = interrupts.for_batch()

            def finish_oldest() -> None:
                """Sums are added here, in order, for the same bits each run."""
                interrupts.check(stop)
                future, terms = pending[0]
                done(future.result())
                pending.popleft()
                for total, term in terms:
                    total += term

            try:
                for row in map(list, rows):
                    terms = [(row[i], np.zeros_like(row[i])) for i in sums]
                    for i, (_, term) in zip(sums, terms, strict=True):
                        row[i] = term
                    pending.append((self._submit(step, *row), terms))
                    if len(pending) == _WINDOW:
                        finish_oldest()
                while pending:
                    finish_oldest()
            finally:  # After an error, nothing may still be using the program's buffers.
                wait([future for future, _ in pending if not future.cancel()])
            return None

        return side_by_side
