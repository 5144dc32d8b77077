"""The static values of one call."""

import functools
from collections.abc import Hashable
from typing import Any

import numpy as np

_PLAIN = (bool, int, str, bytes, type(None), np.dtype, type)
_INEXACT = (float, complex, np.number, np.bool_)


class Statics:
    """Values by name. They are compared by type and value, or by identity if they have no hash."""

    def __init__(self, values: dict[Any, Any]) -> None:
        self.values = values

    def __repr__(self) -> str:
        return f"<statics {', '.join(map(str, self.values))}>"

    @functools.cached_property
    def key(self) -> Hashable:
        return tuple([(name, key_of(value)) for name, value in self.values.items()])

    @property
    def plain(self) -> bool:
        return all(map(is_plain, self.values.values()))


NO_STATICS = Statics({})


def is_plain(value: Any) -> bool:
    """Whether `value` cannot change, and a cache may hold it without keeping much alive."""
    if isinstance(value, tuple):
        return all(map(is_plain, value))
    return isinstance(value, (*_PLAIN, *_INEXACT))


def key_of(value: Any) -> Hashable:
    if isinstance(value, _PLAIN):
        return type(value), value
    if isinstance(value, _INEXACT):  # Equality would confuse -0.0 with 0.0, and lose a NaN.
        return type(value), value if value and value == value else repr(value)
    if isinstance(value, tuple):
        return type(value), tuple(map(key_of, value))
    try:
        hash(value)
    except TypeError:
        return id(value)
    return type(value), value
