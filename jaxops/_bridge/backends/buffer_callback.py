"""The CPU's backend for Python code, which reads and writes XLA's buffers where they are."""

from collections.abc import Sequence
from typing import Any

from jaxops._bridge.backends.base import Request
from jaxops._bridge.backends.callbacks import callback
from jaxops._core import jax_internals


def takes(request: Request) -> bool:
    return request.can_share_memory and jax_internals.has_buffer_callback(request.ctx)


def lower(request: Request, operands: Sequence[Any]) -> Sequence[Any]:
    run = callback(request, on_every_device=True)
    return jax_internals.lower_buffer_callback(request.ctx, run, *operands)
