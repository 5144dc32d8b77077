"""The CPU's backend for Python code, which reads and writes XLA's buffers where they are."""

from collections.abc import Sequence
from typing import Any

from jaxops._bridge.backends.base import Request
from jaxops._bridge.backends.callbacks import callback
from jaxops._core import jax_internals


def takes(request: Request) -> bool:
    # On an automatic mesh, only pure_callback runs once rather than once for each device.
    is_automatic = (jax_internals.device_count(request.ctx) or 1) > 1
    has_hook = jax_internals.has_buffer_callback(request.ctx)
    return request.can_share_memory and not is_automatic and has_hook


def lower(request: Request, operands: Sequence[Any]) -> Sequence[Any]:
    return jax_internals.lower_buffer_callback(request.ctx, callback(request), *operands)
