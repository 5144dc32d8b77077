"""Copies of data that its owner may change later."""

import collections
import copy
import weakref
from typing import Any

import numpy as np

_SMALL_BYTES = 1 << 14

_copies: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()
"""By the original's id. Calls that see an array unchanged share one copy of it."""


def is_sparse(value: Any) -> bool:
    return str(type(value).__module__).startswith("scipy.sparse._") and hasattr(value, "tocsr")


def is_frozen(array: Any) -> bool:
    """Whether `array`, and every array that it is a view of, is read-only."""
    return not isinstance(array, np.ndarray) or (
        not array.flags.writeable and is_frozen(array.base)
    )


def same_bits(a: np.ndarray, b: np.ndarray) -> bool:
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if a.nbytes <= _SMALL_BYTES or a.itemsize not in (1, 2, 4, 8) or a.dtype.hasobject:
        return a.tobytes() == b.tobytes()
    return np.array_equal(a.view(f"u{a.itemsize}"), b.view(f"u{a.itemsize}"))


def copy_of(array: np.ndarray) -> np.ndarray:
    known = _copies.get(id(array))
    if known is None or not same_bits(known, array):
        known = _copies[id(array)] = array.copy("K")
    return known


def snapshot(value: Any, memo: dict[int, Any]) -> Any:
    """`value`, with a copy of each list, dict, set, array and sparse matrix in it."""
    if id(value) in memo:
        return memo[id(value)]
    if isinstance(value, np.ndarray):
        if value.dtype != object:
            is_plain = type(value) is np.ndarray
            return value if is_frozen(value) else copy_of(value) if is_plain else value.copy()
        twin = memo[id(value)] = value.copy()
        _replace_items(twin.reshape(-1), enumerate(value.flat), memo)
    elif isinstance(value, tuple):
        items = [snapshot(item, memo) for item in value]
        is_same = all(new is old for new, old in zip(items, value, strict=True))
        return value if is_same else tuple.__new__(type(value), items)
    elif isinstance(value, list | collections.deque | dict):
        twin = memo[id(value)] = copy.copy(value)
        _replace_items(twin, value.items() if isinstance(value, dict) else enumerate(value), memo)
    elif isinstance(value, set | bytearray):
        return copy.copy(value)
    elif is_sparse(value):
        twin = memo[id(value)] = object.__new__(type(value))
        vars(twin).update(snapshot(vars(value), memo))
    else:
        return value
    return twin


def _replace_items(container: Any, items: Any, memo: dict[int, Any]) -> None:
    for key, item in items:
        if type(item) not in (int, float, str) and (new := snapshot(item, memo)) is not item:
            container[key] = new
