"""The ways to the host. Outside jit it is `eager`; a program takes the first that will do."""

from collections.abc import Sequence
from typing import Any

from jaxops._bridge.backends import buffer_callback, numba, pure_callback
from jaxops._bridge.backends.base import Backend, Request

__all__ = ["Request", "lower"]

_BACKENDS: tuple[Backend, ...] = (numba, buffer_callback, pure_callback)


def lower(request: Request, operands: Sequence[Any]) -> Sequence[Any]:
    backend = next(backend for backend in _BACKENDS if backend.takes(request))
    return backend.lower(request, operands)
