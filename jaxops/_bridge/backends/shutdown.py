"""Letting queued programs finish before Python does: a callback after that aborts the process."""

import atexit
import contextlib
import functools
import os

import jax
import numpy as np

from jaxops._bridge.run import interrupts

stop: list[bool] = []
"""Not empty while the process is ending after Ctrl-C, when callbacks fail at once."""


@functools.cache
def wait_at_exit() -> None:
    atexit.register(_wait, os.getpid())


def _wait(process: int) -> None:
    if os.getpid() != process:  # A forked child has none of XLA's threads.
        return
    if interrupts.has_happened:
        stop.append(True)
    # Each device runs its programs in order, and so do devices that run one together.
    devices = jax.local_devices()
    groups = dict.fromkeys([*((device,) for device in devices), tuple(devices)])
    shardings = [jax.NamedSharding(jax.sharding.Mesh(group, "all"), jax.P()) for group in groups]
    with jax.set_mesh(None), jax.transfer_guard("allow"), jax.disable_jit(False):
        for sharding in shardings:
            with contextlib.suppress(jax.errors.JaxRuntimeError):  # An earlier program's failure.
                last = jax.jit(lambda x: x + x, out_shardings=sharding)(np.float32(0))
                last.block_until_ready()
    stop.clear()
