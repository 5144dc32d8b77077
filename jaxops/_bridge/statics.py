"""The static values of one call."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from jaxops._bridge.snapshots import is_sparse, snapshot

_EXACT = (bool, int, str, bytes, type(None), np.dtype, type)
_INEXACT = (float, complex, np.number, np.bool_)


class Statics:
    """Values by name. They are the caller's own objects until `freeze`."""

    def __init__(self, values: dict[Any, Any], digest: int = 0) -> None:
        self.values, self.is_frozen, self._digest = values, False, digest

    def __repr__(self) -> str:
        return f"<statics {', '.join(map(str, self.values))}>"

    def freeze(self) -> None:
        """Copy the data that could change, for a call that will run, or run again, later."""
        if not self.is_frozen:
            self.values, self.is_frozen, self._digest = snapshot(self.values, {}), True, 0

    @property
    def key(self) -> Hashable:
        """Equal for frozen statics that are the same, for as long as one of them lives."""
        return key_of(self.values)

    @property
    def digest(self) -> int:
        """32 bits that tell these statics from others in this process."""
        self._digest = self._digest or hash(self.key) & 0xFFFF_FFFF | 1
        return self._digest

    @property
    def plain(self) -> bool:
        return all(map(is_plain, self.values.values()))


NO_STATICS = Statics({})


def is_plain(value: Any) -> bool:
    """Whether `value` cannot change, and a cache may hold it without keeping much alive."""
    if isinstance(value, tuple):
        return all(map(is_plain, value))
    return isinstance(value, (*_EXACT, *_INEXACT))


def key_of(value: Any, depth: int = 8) -> Any:
    """A value's type and contents or, for an array or an object with no hash, its identity."""
    if isinstance(value, _EXACT):
        return type(value), value
    if isinstance(value, _INEXACT):  # Equality would confuse -0.0 with 0.0, and lose a NaN.
        return type(value), value if value and value == value else repr(value)
    if depth and is_sparse(value):
        return type(value), key_of(vars(value), depth - 1)
    if depth and isinstance(value, tuple | list | set | dict):
        if getattr(value, "__dict__", None):  # A subclass with more to it than its items.
            return id(value)
        items = value.items() if isinstance(value, dict) else value
        return type(value), tuple([key_of(item, depth - 1) for item in items])
    try:
        hash(value)
    except TypeError:
        return id(value)
    return type(value), value
