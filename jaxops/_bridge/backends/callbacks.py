"""What every callback from a compiled program does around the host's own work."""

import traceback
from collections.abc import Callable
from typing import Any

import jax

from jaxops._bridge.backends import float_mode, shutdown
from jaxops._bridge.backends.base import Request
from jaxops._bridge.backends.rendezvous import Rendezvous
from jaxops._bridge.plan import Plan
from jaxops._bridge.run import interrupts
from jaxops._bridge.run.host import explain
from jaxops._bridge.run.locks import enclosing
from jaxops._core import jax_internals


def callback(request: Request, on_every_device: bool) -> Callable[..., None]:
    """A function of an ignored argument, the operands, and then the results, which it fills."""
    interrupts.listen()
    plan, statics = request.plan, request.statics
    run = request.host.runner(plan, request.shapes, statics)
    device = None
    if not request.on_cpu:  # There a program waits in a queue while its caller goes on.
        shutdown.wait_at_exit()
        # JAX code in an op gets a device of its own, or it could wait for the calling program.
        device = jax_internals.private_cpu_device(("ops", min(len(enclosing.value), 2)))
    use_device, restore_device = jax_internals.switch(jax.default_device)
    tiny, set_mode, default_mode = float_mode.SUBNORMAL, float_mode.set_mode, float_mode.DEFAULT
    stop = shutdown.stop
    flushing: list[bytes] = []  # The mode is the same on all of XLA's threads.

    def on_host(_: Any, *buffers: Any) -> None:
        if is_flushing := not tiny * 1.0:
            if not flushing:
                flushing.append(float_mode.current())
            set_mode(default_mode)
        if device is not None:
            previous = use_device(device)
        try:
            if stop:
                raise KeyboardInterrupt
            run(statics, None, *buffers)
            return
        except BaseException as error:
            message = report(plan, error)
            if isinstance(error, KeyboardInterrupt) and not stop:
                interrupts.raise_in_caller()
        finally:
            if device is not None:
                restore_device(previous)
            if is_flushing:
                set_mode(flushing[0])
        del buffers
        raise RuntimeError(message)

    if not on_every_device or request.local_devices == 1:
        return on_host
    shared_operands = len(plan.operands) if request.is_replicated else None
    return Rendezvous(request.local_devices).around(on_host, shared_operands)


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
