"""XLA's threads flush subnormal numbers to zero. User code gets the mode that Python started in."""

import ctypes
import os
from typing import Any

SUBNORMAL = 5e-324
"""Its product with 1 is zero exactly where the thread is flushing."""

# The "mode" functions skip the exception flags, and are several times quicker. Only glibc has them.
_library = ctypes.PyDLL(None if os.name == "posix" else "ucrtbase")
_suffix = "mode" if hasattr(_library, "fesetmode") else "env"
read_mode, restore = _library[f"feget{_suffix}"], _library[f"feset{_suffix}"]

Mode = ctypes.c_uint64 * 8
"""Large enough for either structure."""


def current() -> Any:
    read_mode(mode := Mode())
    return mode


DEFAULT = current()
_flushing: list[Any] = []


def enter_default() -> Any:
    """Leave the flushing mode, which is the same on all of XLA's threads, and return it."""
    if not _flushing:
        _flushing.append(current())
    restore(DEFAULT)
    return _flushing[0]
