"""Where user code runs: on the caller's thread, or on the op's `executor`."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

from jaxops._bridge.plan import Plan
from jaxops._bridge.run.executors.base import Executor
from jaxops._bridge.run.executors.threads import OnPool, SideBySide
from jaxops._bridge.run.executors.workers import InWorkers
from jaxops._bridge.run.locks import Locks

__all__ = ["Executor", "choose"]


def choose(plan: Plan, pool: Any, locks: Locks | None) -> Executor:
    """`locks` is `None` for code that is thread-safe."""
    if pool is None:
        return Executor(plan, pool, locks)
    if not isinstance(pool, ThreadPoolExecutor):
        return InWorkers(plan, pool, locks)
    return (SideBySide if locks is None else OnPool)(plan, pool, locks)
