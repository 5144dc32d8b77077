"""Values that are not arrays, held as they were and compared by what they hold."""

import enum
import types
from typing import Any

import numpy as np
import torch

_PLAIN = (
    *(int, str, bytes, type(None), type(...), type, enum.Enum, range, np.dtype),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size),
)
_FLOATING = (float, complex, np.generic)


class Constant:
    """A value whose lists, dicts and sets are copied, so that neither side can change the other's.

    Args:
        opens_objects: Treat an object's attributes likewise. Otherwise it counts by identity.
    """

    def __init__(self, value: Any, opens_objects: bool = False) -> None:
        self._opens_objects = opens_objects
        self.objects: list[Any] = []
        """The parts that count by identity, and so may have changed since."""
        self._value = self._copy(value, ())
        self._key = self._key_of(self._value, ())

    def copy(self) -> Any:
        return self._copy(self._value, ())

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._key == other._key

    def __repr__(self) -> str:
        return repr(self._value)

    def __reduce__(self) -> tuple[Any, ...]:
        return Constant, (self._value, self._opens_objects)  # The key may hold ids.

    def _opens(self, value: Any, parents: tuple[int, ...]) -> bool:
        return self._opens_objects and is_record(value) and id(value) not in parents

    def _copy(self, value: Any, parents: tuple[int, ...]) -> Any:
        kind = type(value)
        if kind is dict:
            return {key: self._copy(item, parents) for key, item in value.items()}
        if kind in (tuple, list, set):
            return kind(self._copy(item, parents) for item in value)
        if self._opens(value, parents):
            twin = object.__new__(kind)
            vars(twin).update(self._copy(vars(value), (*parents, id(value))))
            return twin
        return value

    def _key_of(self, value: Any, parents: tuple[int, ...]) -> object:
        kind = type(value)
        if isinstance(value, _PLAIN):
            return kind, value
        if isinstance(value, _FLOATING) or kind is slice:
            return kind, repr(value)  # It tells -0.0 from 0.0, and a NaN equals itself.
        if kind in (dict, tuple, list, set, frozenset):
            items = value.items() if kind is dict else value
            return kind, tuple([self._key_of(item, parents) for item in items])
        if self._opens(value, parents):
            return kind, self._key_of(vars(value), (*parents, id(value)))
        self.objects.append(value)
        return id(value)


def is_record(value: Any) -> bool:
    """Whether `value` is nothing but its attributes, as a key-value cache or a config is."""
    kind = type(value)
    return kind.__new__ is object.__new__ and hasattr(value, "__dict__") and not callable(value)


def is_label(value: Any) -> bool:
    """Whether `value` could not be, or stand in for, an array or a tree of them."""
    if isinstance(value, tuple | list | dict):
        items = value.values() if isinstance(value, dict) else value
        return bool(items) and all(map(is_label, items))
    labels = (str, bytes, type, enum.Enum, np.dtype, torch.dtype, torch.device, types.FunctionType)
    return isinstance(value, labels)
