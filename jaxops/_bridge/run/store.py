"""Saved state between a forward call and its rules.

A program cannot carry Python objects, so it carries a handle, an array that names them. A handle
may outlive its state, and then forward runs again: losing state costs time, never correctness.

The first rule to use some state frees it, so a training loop leaves nothing behind. A second use
shows that there may be many, so the state that it makes is kept until it has gone unused a while.
"""

import collections
import contextlib
import math
import mmap
import pathlib
import secrets
import struct
import threading
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from jaxops._bridge.objects import PrivateState
from jaxops._bridge.plan import Spec
from jaxops._bridge.run.saved import Saved

# A serial number in two halves, then the element's place in its batch.
HANDLE_SPEC = Spec((3,), np.dtype(np.uint32), "the handle")

_HANDLE = struct.Struct("3I")

# Without `max_saved`, the oldest state goes once either limit is passed. The first few always stay.
DEFAULT_MAX_SAVED = 4096
DEFAULT_MAX_BYTES = 256 << 20
ALWAYS_KEPT = 16

_IDLE_FORWARDS = 16
"""After this many later forward calls, state that was kept for reuse is taken to be finished."""
_FEW = 4
"""Below this many entries, the process's memory is not measured: that would slow small ops."""


class Entry:
    """The state of one call to the host."""

    handles, nbytes = b"", 0

    def __init__(self, serial: int, signature: Hashable, states: list[Any], is_kept: bool) -> None:
        self.serial, self.signature, self.states, self.is_kept = serial, signature, states, is_kept
        self._places: dict[Hashable, int] | None = None

    def state(self, place: Hashable) -> Saved:
        """The state at a place in forward's batch. An empty one is added where there is none."""
        if self._places is None:
            self._places = {i: i for i, state in enumerate(self.states) if state is not None}
        if place not in self._places:
            self._places[place] = len(self.states)
            self.states.append(Saved())
        return self.states[self._places[place]]


class Store(PrivateState):
    """One op's saved state, oldest first."""

    def __init__(self, max_saved: int | None) -> None:
        self._max_count = DEFAULT_MAX_SAVED if max_saved is None else max_saved
        self._max_bytes = DEFAULT_MAX_BYTES if max_saved is None else math.inf
        self._entries: collections.OrderedDict[int, Entry] = collections.OrderedDict()
        self._last_used: collections.OrderedDict[int, int] = collections.OrderedDict()
        """For each entry that is kept for reuse, the latest serial number at its last use."""
        self._nbytes, self._resident_before = 0, 0.0
        self._lock = threading.RLock()  # A finalizer may come back in on the same thread.
        # A random start keeps another process's handles from naming this one's state.
        self._serial = self._last_evicted = secrets.randbits(62)

    def put(self, states: list[Any], signature: Hashable, is_kept: bool, handles: Any) -> None:
        """Keep a forward call's `states`, and write the handles that name them."""
        with self._lock:
            serial = self._serial = self._serial + 1
            freed = self._add(entry := Entry(serial, signature, states, is_kept))
            while self._last_used:
                oldest, used = next(iter(self._last_used.items()))
                if used + _IDLE_FORWARDS >= serial:
                    break
                freed.append(self.pop(oldest))
        del freed  # Only now, outside the lock, since a finalizer may run any code.
        if handles.ndim == 1:
            _HANDLE.pack_into(handles, 0, serial >> 32, serial & 0xFFFF_FFFF, 0)
        else:
            handles[..., :2] = divmod(serial, 1 << 32)
            handles[..., 2] = np.arange(handles.size // 3).reshape(handles.shape[:-1])
        entry.handles = handles.tobytes()

    def _add(self, entry: Entry) -> list[Any]:
        """Returns the entries that it evicted."""
        nbytes, hides_size = 0, False
        for state in entry.states:
            if state is not None:
                nbytes, hides_size = nbytes + state.nbytes, hides_size or state.hides_size
        entries, evicted = self._entries, [self.pop(entry.serial)] if entry.is_kept else []
        entries[entry.serial], entry.nbytes = entry, nbytes
        self._nbytes += nbytes
        # Freed memory seldom goes back to the system, so growth is stopped, not undone.
        has_grown = len(entries) >= _FEW and self._has_grown_too_much(hides_size)
        while len(entries) > self._max_count or (
            len(entries) > ALWAYS_KEPT and (self._nbytes > self._max_bytes or has_grown)
        ):
            evicted.append(self.pop(oldest := next(iter(entries))))
            self._last_evicted, has_grown = max(self._last_evicted, oldest), False
        return evicted

    def _has_grown_too_much(self, hides_size: bool) -> bool:
        """Objects such as SuperLU's factors hide their size, but the process's own shows it."""
        if len(self._entries) == _FEW:
            self._resident_before = 0.0
        if not hides_size or self._max_bytes == math.inf:
            return False
        resident = _resident_bytes()
        self._resident_before = self._resident_before or resident
        return resident == math.inf or resident - self._resident_before > self._max_bytes

    def pop(self, serial: int) -> Entry | None:
        with self._lock:
            entry = self._entries.pop(serial, None)
            if entry is not None:
                self._nbytes -= entry.nbytes
                if entry.is_kept:
                    self._last_used.pop(serial, None)
        return entry

    def release(self, handles: np.ndarray) -> None:
        """Free the state of a derivative that does not read it."""
        for serial in serials(handles):
            if (entry := self.pop(serial)) is not None:
                self.put_back([entry])

    def take_whole(self, handles: np.ndarray, signature: Hashable, count: int) -> Any:
        """As `take`, where the handles are just those that a forward call wrote, or else `None`."""
        written = handles.tobytes()
        high, low, _ = _HANDLE.unpack_from(written)
        entry = self._entries.get(high << 32 | low)
        if (
            entry is None
            or entry.is_kept
            or (entry.handles, entry.signature) != (written, signature)
        ):
            return None
        is_taken = (
            len(entry.states) == count and None not in entry.states and self.pop(entry.serial)
        )
        return entry.states if is_taken else None

    def take(self, handles: Iterable[np.ndarray], signature: Hashable) -> tuple[list[Saved], Any]:
        """Each element's state, and the entries to give to `put_back` after their use."""
        entries: dict[int, Entry] = {}
        states, taken = [], set()
        for handle in handles:
            if handle.ndim == 1:
                high, low, place = handle.tolist()
                serial = high << 32 | low
            else:
                serial, place = self._whole_batch(handle)
            entry = entries.get(serial)
            if entry is None:
                entry = entries[serial] = self._entry(serial, signature)
            state = entry.state(place)
            if entry.is_kept or state in taken:
                state.share()
            taken.add(state)
            states.append(state)
        return states, entries.values()

    def _whole_batch(self, handle: np.ndarray) -> tuple[int, Hashable]:
        """A vectorized call's `ctx` describes its whole batch, so that must return, in order."""
        serial, *others = serials(handle)
        places = handle[..., 2].ravel()
        if not others and np.array_equal(places, np.arange(len(places))):
            return serial, 0
        return serial, handle.tobytes()

    def _entry(self, serial: int, signature: Hashable) -> Entry:
        entry = self._entries.get(serial)
        if entry is not None and entry.signature != signature:  # It is another call's.
            return Entry(serial, signature, [], is_kept=False)
        was_used = self._last_evicted < serial <= self._serial
        return self.pop(serial) or Entry(serial, signature, [], is_kept=was_used)

    def put_back(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            if entry.is_kept:
                with self._lock:
                    evicted = self._add(entry)
                    if entry.serial in self._entries:
                        self._last_used[entry.serial] = self._serial
                del evicted


def serials(handles: np.ndarray) -> list[int]:
    return list(dict.fromkeys(high << 32 | low for high, low, _ in handles.reshape(-1, 3).tolist()))


def _resident_bytes() -> float:
    """Infinite where the system does not say, so that only `ALWAYS_KEPT` entries stay."""
    with contextlib.suppress(OSError):
        return int(pathlib.Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE
    return math.inf
