"""The CPU's backend for Numba code, which XLA calls directly. Numba is imported on first use."""

from collections.abc import Sequence
from typing import Any

from jaxops._bridge.backends.base import Request


def takes(request: Request) -> bool:
    if not (request.plan.rule.is_numba and request.can_share_memory):
        return False
    from jaxops._bridge.backends.numba import handler

    return handler.takes(request)


def lower(request: Request, operands: Sequence[Any]) -> Sequence[Any]:
    from jaxops._bridge.backends.numba import handler

    return handler.lower(request, operands)
