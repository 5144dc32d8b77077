"""What every callback from a compiled program does around the host's own work."""

import traceback
from collections.abc import Callable
from typing import Any

from jaxops._bridge.backends.base import Request
from jaxops._bridge.plan import Plan
from jaxops._bridge.run.host import explain


def callback(request: Request) -> Callable[..., None]:
    """A function of an ignored argument, the operands, and then the results, which it fills."""
    plan, statics = request.plan, request.statics
    run = request.host.runner(plan, request.shapes)

    def on_host(_: Any, *buffers: Any) -> None:
        try:
            run(statics, None, *buffers)
            return
        except BaseException as error:
            message = report(plan, error)
        del buffers
        raise RuntimeError(message)

    return on_host


def report(plan: Plan, error: BaseException) -> str:
    """The text of `error`, which is stripped of its frames: they hold views of XLA's memory."""
    explain(plan, error)
    text = "".join(traceback.format_exception(error))
    pending: list[BaseException | None] = [error]
    while pending:
        link = pending.pop()
        if link is not None and link.__traceback__ is not None:
            traceback.clear_frames(link.__traceback__)
            link.__traceback__ = None
            pending += [link.__cause__, link.__context__, *getattr(link, "exceptions", ())]
    return f"{plan.where} failed.\n{text}"
