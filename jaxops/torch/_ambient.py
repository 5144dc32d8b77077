"""PyTorch's state outside a call's arguments: the thread's modes and the process's switches."""

import contextlib
import threading
from collections.abc import Callable, Iterator

import torch

lock = threading.RLock()
"""Held by PyTorch code that may touch a generator or another global, whatever its op."""


class _SwitchedOff:
    """Holds a switch of the whole process off for as long as any thread is inside."""

    def __init__(self, read: Callable[[], bool], write: Callable[[bool], None]) -> None:
        self._read, self._write = read, write
        self._lock, self._inside, self._was_on = threading.Lock(), 0, True

    def __enter__(self) -> None:
        with self._lock:
            if not self._inside:
                self._was_on = self._read()
                self._write(False)
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                self._write(self._was_on)


# The attention layers' inference path zeroes padded positions, so with it a value would depend on
# whether JAX differentiates it.
_no_fast_path = _SwitchedOff(
    torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled
)

no_flash_attention = _SwitchedOff(
    torch.backends.cuda.flash_sdp_enabled, torch.backends.cuda.enable_flash_sdp
)
"""The CPU's fused attention obeys this too. It has no vmap rule, forward mode or second order."""

no_vmap_warning = _SwitchedOff(lambda: True, torch._C._functorch._set_vmap_fallback_warning_enabled)
"""PyTorch warns of each operator that its vmap loops over, which still beats a loop of calls."""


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
