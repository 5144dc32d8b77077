"""PyTorch's state outside a call's arguments: the thread's modes and the process's generator."""

import contextlib
import threading
from collections.abc import Iterator

import torch

lock = threading.RLock()
"""Held by PyTorch code that may touch the generator or another global, whatever its op."""


@contextlib.contextmanager
def default_modes(grad: bool) -> Iterator[None]:
    """Set aside the thread's modes: XLA may run a call on the caller's thread, or on any other."""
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


@contextlib.contextmanager
def seeded(seed: int | None) -> Iterator[None]:
    """Draw from `seed`, or refuse to draw if it is `None`. The generator ends as it began."""
    generator = torch.default_generator
    with lock:
        before = generator.get_state()
        if seed is not None:
            generator.manual_seed(seed)
        try:
            yield
            if seed is None and not torch.equal(before, generator.get_state()):
                raise ValueError(needs_key("PyTorch's generator"))
        finally:
            generator.set_state(before)


def needs_key(source: str) -> str:
    return (
        f"it draws random numbers from {source}, but the call has no key. "
        "Pass key=jax.random.key(...), and a new one for each draw."
    )
