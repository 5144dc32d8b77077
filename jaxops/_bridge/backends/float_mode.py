"""XLA's threads flush subnormal numbers to zero. User code gets the mode that Python started in."""

import ctypes
import os

SUBNORMAL = 5e-324
"""Its product with 1 is zero exactly where the thread is flushing: a quicker test than C's."""

# The "mode" functions skip the exception flags, and are several times quicker. Only glibc has them.
_library = ctypes.PyDLL(None if os.name == "posix" else "ucrtbase")
_suffix = "mode" if hasattr(_library, "fesetmode") else "env"
read_mode, set_mode = _library[f"feget{_suffix}"], _library[f"feset{_suffix}"]
set_mode.restype = None

MODE_BYTES = 64
"""Enough for either structure."""


def current() -> bytes:
    read_mode(mode := ctypes.create_string_buffer(MODE_BYTES))
    return mode.raw


DEFAULT = current()
