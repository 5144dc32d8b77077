"""Copies of data that its owner may change later."""

import collections
import contextlib
import copy
import sys
import weakref
from typing import Any

import numpy as np

_SMALL_BYTES = 1 << 14
_CONTAINERS = (collections.OrderedDict, dict, list, collections.deque)

_copies: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()
"""By the original's id. Calls that see an array unchanged share one copy of it."""


def is_sparse(value: Any) -> bool:
    sparse = sys.modules.get("scipy.sparse")
    return hasattr(sparse, "issparse") and sparse.issparse(value)  # type: ignore[union-attr]


def is_frozen(array: Any) -> bool:
    """Whether `array`, and all the memory that it is a view of, is read-only."""
    if isinstance(array, np.ndarray):
        return not array.flags.writeable and is_frozen(array.base)
    if isinstance(array, memoryview):
        return array.readonly
    # `sliding_window_view` puts an object of its own between a view and its base.
    return not hasattr(array, "base") or is_frozen(array.base)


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
    twin: Any
    if isinstance(value, np.ndarray):
        if value.dtype != object:
            is_plain = type(value) is np.ndarray
            return value if is_frozen(value) else copy_of(value) if is_plain else value.copy()
        twin = memo[id(value)] = value.copy()
        _replace_items(np.ndarray, twin.reshape(-1), enumerate(value.flat), memo)
    elif isinstance(value, tuple):
        items = [snapshot(item, memo) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        twin = memo[id(value)] = tuple.__new__(type(value), items)
    elif isinstance(value, _CONTAINERS):  # SciPy's dok format is a dict.
        base: Any = next(base for base in _CONTAINERS if isinstance(value, base))
        twin = memo[id(value)] = _shallow_copy(base, value)
        pairs = base.items(value) if isinstance(value, dict) else enumerate(base.__iter__(value))
        _replace_items(base, twin, pairs, memo)
    elif isinstance(value, set | bytearray | np.void):
        return copy.copy(value)
    elif is_sparse(value):
        twin = memo[id(value)] = object.__new__(type(value))
    else:
        return value
    if attributes := getattr(value, "__dict__", None):
        object.__setattr__(twin, "__dict__", snapshot(attributes, memo))
    return twin


def _shallow_copy(base: Any, value: Any) -> Any:
    with contextlib.suppress(Exception):
        if (twin := copy.copy(value)) is not value:
            return twin
    # A read-only subclass is its own copy, or refuses to be filled.
    twin = base.__new__(type(value))
    if isinstance(value, dict):
        for key, item in base.items(value):
            base.__setitem__(twin, key, item)
    else:
        base.extend(twin, value)
    return twin


def _replace_items(base: Any, container: Any, items: Any, memo: dict[int, Any]) -> None:
    for key, item in items:
        if type(item) not in (int, float, str) and (new := snapshot(item, memo)) is not item:
            base.__setitem__(container, key, new)
