"""PyTorch's state outside a call's arguments: the thread's modes and the process's switches."""

import contextlib
import threading
from collections.abc import Iterator

import torch

lock = threading.RLock()
"""Held by PyTorch code that may touch a generator or another global, whatever its op."""


class _NoFastPath:
    """Turns off the inference path of PyTorch's attention layers while any call runs.

    That path zeroes padded positions, so a value would depend on whether JAX differentiates it.
    """

    def __init__(self) -> None:
        self._lock, self._calls, self._was_enabled = threading.Lock(), 0, True

    def __enter__(self) -> None:
        with self._lock:
            if not self._calls:
                self._was_enabled = torch.backends.mha.get_fastpath_enabled()
                torch.backends.mha.set_fastpath_enabled(False)
            self._calls += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._calls -= 1
            if not self._calls:
                torch.backends.mha.set_fastpath_enabled(self._was_enabled)


_no_fast_path = _NoFastPath()


@contextlib.contextmanager
def default_modes(grad: bool) -> Iterator[None]:
    """Set aside the thread's modes: XLA may run a call on the caller's thread, or on any other."""
    with _no_fast_path:
        if torch.is_inference_mode_enabled() or torch.is_autocast_enabled("cpu"):
            with (
                torch.inference_mode(False),
                torch.autocast("cpu", enabled=False),
                torch.set_grad_enabled(grad),
            ):
                yield
        elif torch.is_grad_enabled() == grad:
            yield
        else:
            with torch.set_grad_enabled(grad):
                yield
