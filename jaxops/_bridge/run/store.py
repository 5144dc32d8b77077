"""Saved state between a forward call and its rules.

A program cannot carry Python objects, so it carries a handle, an array that names them. A handle
may outlive its state, and then forward runs again: losing state costs time, never correctness.
"""

import collections
import itertools
import math
import secrets
import threading
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from jaxops._bridge.plan import Spec
from jaxops._bridge.run.saved import Saved

# A serial number in two halves, then the element's place in its batch.
HANDLE_SPEC = Spec((3,), np.dtype(np.uint32), "the handle")

# Without `max_saved`, the oldest state goes once either limit is passed. The first few always stay.
DEFAULT_MAX_SAVED = 4096
DEFAULT_MAX_BYTES = 256 << 20
ALWAYS_KEPT = 16


class _Entry(NamedTuple):
    states: list[Saved]
    shapes: int
    nbytes: int


class Store:
    """One op's saved state, oldest first."""

    def __init__(self, max_saved: int | None) -> None:
        self._max_count = DEFAULT_MAX_SAVED if max_saved is None else max_saved
        self._max_bytes = DEFAULT_MAX_BYTES if max_saved is None else math.inf
        self._entries: collections.OrderedDict[int, _Entry] = collections.OrderedDict()
        self._nbytes = 0
        self._lock = threading.Lock()
        # A random start keeps another process's handles from naming this one's state.
        self._serials = itertools.count(secrets.randbits(62) + 1)

    def put(self, states: list[Saved], shapes: int, least: int, handles: np.ndarray) -> None:
        """Keep `states`, and write the handles that name them."""
        entry = _Entry(states, shapes, max(least, sum(state.nbytes for state in states)))
        evicted = []  # Freed after the lock, since a finalizer may run any code.
        with self._lock:
            serial = next(self._serials)
            self._entries[serial] = entry
            self._nbytes += entry.nbytes
            while len(self._entries) > self._max_count or (
                self._nbytes > self._max_bytes and len(self._entries) > ALWAYS_KEPT
            ):
                evicted.append(self._entries.popitem(last=False)[1])
                self._nbytes -= evicted[-1].nbytes
        handles[...] = (*divmod(serial, 1 << 32), 0)
        if handles.ndim > 1:
            handles[..., 2] = np.arange(handles.size // 3).reshape(handles.shape[:-1])

    def _pop(self, high: int, low: int) -> _Entry | None:
        with self._lock:
            entry = self._entries.pop(high << 32 | low, None)
            self._nbytes -= entry.nbytes if entry else 0
        return entry

    def release(self, handles: np.ndarray) -> None:
        for high, low, _ in handles.reshape(-1, 3).tolist():
            self._pop(high, low)

    def take(self, handles: Iterable[np.ndarray], shapes: int) -> list[Saved]:
        """Remove and return each element's state."""
        entries: dict[tuple[int, int], _Entry | None] = {}
        found: dict[bytes, Saved] = {}
        states = []
        for handle in handles:
            if (state := found.get(handle.tobytes())) is not None:
                state.is_reused = True
            else:
                rows = handle.reshape(-1, 3).tolist()
                for high, low, _ in rows:
                    entries[high, low] = entries.get((high, low)) or self._pop(high, low)
                high, low, place = rows[0]
                entry = entries[high, low]
                # A vectorized call's ctx describes its whole batch, which must return in order.
                is_whole = handle.ndim == 1 or rows == [[high, low, i] for i in range(len(rows))]
                is_found = entry is not None and entry.shapes == shapes and is_whole
                state = found[handle.tobytes()] = entry.states[place] if is_found else Saved()
            states.append(state)
        return states
