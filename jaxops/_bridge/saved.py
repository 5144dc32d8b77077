"""`ctx`: what a forward pass leaves on the host for its backward pass.

A program cannot carry Python objects, so it carries a ticket, an array that names them. A ticket
may outlive its objects, and then forward runs again: losing one costs time, never correctness.
"""

import collections
import itertools
import math
import secrets
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from jaxops._bridge.signature import Shape

TICKET_SHAPE = (3,)
"""A serial number in two halves, then the element's place in its batch."""
TICKET_DTYPE = np.dtype(np.uint32)

# Without `max_saved`, the oldest state goes once either limit is passed. The first few always stay.
DEFAULT_MAX_SAVED = 4096
DEFAULT_MAX_BYTES = 256 << 20
ALWAYS_KEPT = 16

_MUTABLE = {list, dict, set, collections.deque, collections.OrderedDict, collections.defaultdict}


class Context:
    """Holds, as attributes, whatever one forward call saves for its backward."""


class PrivateState:
    """Base of what an adapter puts on `ctx`, and which the bridge does not look inside.

    The adapter promises that no other call changes it, and that a rule can use it again.
    """

    __slots__ = ()


class FrozenContext(Context):
    """A `ctx` after its forward call. One may serve many backward calls, so none may change it."""

    def __getattr__(self, name: str) -> NoReturn:
        saved = ", ".join(vars(self)) or "nothing"
        raise AttributeError(f"ctx has no `{name}`; forward saved {saved}. Set ctx.{name} there.")

    def __setattr__(self, name: str, value: Any = None) -> NoReturn:
        raise AttributeError(f"ctx is read-only after forward. Keep `{name}` in a local variable.")

    __delattr__ = __setattr__


def freeze(ctx: Context) -> int:
    """Make `ctx` and its arrays read-only, and return how many bytes those hold."""
    sizes: list[int] = []
    attributes = vars(ctx)
    for name, value in attributes.items():
        attributes[name] = _read_only(value, sizes, depth=4)
    ctx.__class__ = FrozenContext
    return sum(sizes)


def duplicate(ctx: Context) -> Context:
    """A frozen `ctx` with containers of its own, which one backward call may use up."""
    twin = Context()
    vars(twin).update(vars(ctx))
    freeze(twin)
    return twin


def _read_only(value: Any, sizes: list[int], depth: int) -> Any:
    """`value` in new containers, with read-only views for arrays, whose sizes go in `sizes`."""
    kind = type(value)
    if isinstance(value, np.ndarray):
        sizes.append(value.nbytes)
        value = value.view()  # The array itself may be in use elsewhere.
        value.setflags(False)
    elif depth and kind in _MUTABLE:
        value = value.copy()
        if kind is not set:
            for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
                value[key] = _read_only(item, sizes, depth - 1)
    elif depth and (kind is tuple or (isinstance(value, tuple) and hasattr(value, "_make"))):
        value = getattr(value, "_make", tuple)([_read_only(x, sizes, depth - 1) for x in value])
    else:  # Such as a sparse matrix.
        parts = list(getattr(value, "__dict__", {}).values())
        sizes += [part.nbytes for part in parts if isinstance(part, np.ndarray)]
    return value


class Saved(NamedTuple):
    """The state of one callback."""

    contexts: Sequence[Context]
    shapes: tuple[Shape, ...]
    """The inputs' shapes, as each forward call saw them."""
    nbytes: int


class Store:
    """One op's saved state, oldest first."""

    def __init__(self, max_saved: int | None) -> None:
        self._max_count = DEFAULT_MAX_SAVED if max_saved is None else max_saved
        self._max_bytes = DEFAULT_MAX_BYTES if max_saved is None else math.inf
        self._entries: collections.OrderedDict[int, Saved] = collections.OrderedDict()
        self._nbytes = 0
        self._lock = threading.Lock()
        # A random start keeps another process's tickets from naming this one's state.
        self._serials = itertools.count(secrets.randbits(62) + 1)

    def put(self, saved: Saved, tickets: np.ndarray) -> None:
        """Keep `saved`, and write the tickets that name it."""
        evicted = []  # Freed after the lock, since a finalizer may run any code.
        with self._lock:
            serial = next(self._serials)
            self._entries[serial] = saved
            self._nbytes += saved.nbytes
            while len(self._entries) > self._max_count or (
                self._nbytes > self._max_bytes and len(self._entries) > ALWAYS_KEPT
            ):
                evicted.append(self._entries.popitem(last=False)[1])
                self._nbytes -= evicted[-1].nbytes
        tickets[...] = (*divmod(serial, 1 << 32), 0)
        if tickets.ndim > 1:
            tickets[..., 2] = np.arange(tickets.size // 3).reshape(tickets.shape[:-1])

    def take(self, tickets: np.ndarray) -> dict[tuple[int, int], Saved]:
        """Remove and return what is left of the state that the tickets name."""
        found = {}
        with self._lock:
            for high, low, _ in tickets.reshape(-1, 3).tolist():
                saved = self._entries.pop(high << 32 | low, None)
                if saved is not None:
                    found[high, low] = saved
                    self._nbytes -= saved.nbytes
        return found


def redeem(
    found: dict[tuple[int, int], Saved], ticket: np.ndarray, shapes: tuple[Shape, ...]
) -> Context | None:
    """The `ctx` that a forward call with inputs of these shapes saved under `ticket`, if any."""
    if ticket.ndim == 1:
        high, low, place = ticket.tolist()
    else:  # A vectorized call's ctx describes its whole batch, so that must return whole, in order.
        rows = ticket.reshape(-1, 3)
        if (rows[:, :2] != rows[0, :2]).any() or (rows[:, 2] != np.arange(len(rows))).any():
            return None
        high, low, place = rows[0].tolist()
    saved = found.get((high, low))
    return saved.contexts[place] if saved is not None and saved.shapes == shapes else None
