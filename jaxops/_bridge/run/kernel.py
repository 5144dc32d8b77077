"""One element's call, from arrays to arrays."""

from typing import Any

from jaxops._bridge.plan import Plan, Shape
from jaxops._bridge.run import failures, saved
from jaxops._bridge.run.user_code import Step, user_code


class Kernel:
    """User code that sees the batch axes `batch`, inside what the plan wraps around it."""

    def __init__(self, plan: Plan, batch: Shape) -> None:
        self.plan, self._batch = plan, batch
        step = (plan.compute or user_code)(plan, batch)
        self.step: Step = failures.tolerating(plan, saved.with_ctx(plan, batch, step))

    def __reduce__(self) -> Any:
        return Kernel, (self.plan, self._batch)
