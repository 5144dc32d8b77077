"""An op's side of the host. Every backend hands its arrays to this one piece of logic."""

import functools
from collections.abc import Sequence
from typing import Any

import jax

from jaxops._bridge.plan import Plan, Shape
from jaxops._bridge.run import executors, residuals, views
from jaxops._bridge.run.batch import BATCH_INDEX, batch_step
from jaxops._bridge.run.differences import COLUMN
from jaxops._bridge.run.locks import Locks
from jaxops._bridge.run.store import Store
from jaxops._bridge.run.user_code import Step
from jaxops._bridge.statics import Statics


class Host:
    """What the calls of one op share while they run."""

    def __init__(self, thread_safe: bool, executor: Any, max_saved: int | None) -> None:
        self.executor, self.store = executor, Store(max_saved)
        self._locks = None if thread_safe else Locks()

    def runner(
        self, plan: Plan, operand_shapes: Sequence[Shape], statics: Statics | None = None
    ) -> Step:
        """The step for a whole batch, whose state is `None`.

        All that shapes and options decide is settled now, not each time it runs.
        """
        executor = executors.choose(plan, self.executor, self._locks)
        build = functools.partial(batch_step, executor=executor, store=self.store, statics=statics)
        run = residuals.where_genuine(plan, operand_shapes, build, self.store)
        # Numba code cannot keep an array, but seems to after an exception.
        is_checked = plan.convention.zero_copy and not plan.rule.is_numba
        return executor.guard(views.without_leaks(plan, run) if is_checked else run)


def explain(plan: Plan, error: BaseException) -> None:
    """Add to an exception from user code where it happened."""
    if isinstance(error, jax.errors.UnexpectedTracerError | jax.errors.JAXTypeError):
        error.add_note(
            "If the op closes over a value that JAX is tracing, pass it as a positional argument."
        )
    index = tuple(vars(error).pop(BATCH_INDEX, {}).values())
    if index := index[:-1] if plan.operand_index(COLUMN) is not None else index:
        shown = index[0] if len(index) == 1 else index
        error.add_note(f"Raised in {plan.where}, at batch index {shown}.")
    elif plan.where not in str(error):
        error.add_note(f"Raised in {plan.where}.")
