"""Lending NumPy's global generator to one pass, and noticing a pass that takes it unasked."""

import contextlib
import ctypes
import struct
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.random.mtrand import get_bit_generator

# The default generator's 624 words and its position. They are read in place because
# np.random.get_state costs as much as a whole small op.
_TWISTER = struct.Struct("624Ii")

_ops_lock = threading.RLock()


@contextlib.contextmanager
def seeded(seed: list[int], exclusive: bool = True) -> Iterator[None]:
    """Seed the generator for this thread's use, then put it back as it was.

    Args:
        exclusive: Other threads' draws wait, so the code inside must not wait for one of them.
            Otherwise only other ops do.
    """
    with _ops_lock, get_bit_generator().lock if exclusive else _ops_lock:
        state = _take_state()
        try:
            np.random.seed(seed)
            yield
        finally:
            np.random.set_state(state)


def watch[T](body: Callable[[], T]) -> tuple[T, bool]:
    """`body()`, and whether it moved the generator."""
    before = fingerprint()
    result = body()
    if fingerprint() == before:
        return result, False
    # It may have been another thread, so try again with those shut out.
    with _ops_lock, get_bit_generator().lock:
        before = fingerprint()
        return body(), fingerprint() != before


def fingerprint() -> bytes:
    """A value that changes whenever the generator moves."""
    generator = get_bit_generator()
    if type(generator) is np.random.MT19937:
        return ctypes.string_at(generator.ctypes.state_address, _TWISTER.size)
    return repr(generator.state).encode()


def _take_state() -> Any:
    """What `np.random.get_state` would give. It leaves the generator in another state."""
    if type(get_bit_generator()) is not np.random.MT19937:
        return np.random.get_state(legacy=False)
    raw = fingerprint()
    *words, position = _TWISTER.unpack(raw)
    # Normals come in pairs. One that arrives without moving the generator was waiting its turn.
    normal = np.random.standard_normal()
    was_waiting = fingerprint() == raw
    return "MT19937", words, position, int(was_waiting), normal if was_waiting else 0.0
