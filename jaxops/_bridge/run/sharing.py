"""Which objects on a `ctx` something else could change, and whether anything has."""

import collections
import dataclasses
import operator
import sys
import types
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from jaxops._bridge import objects, snapshots
from jaxops._bridge.objects import Kind, kind_of

_IMMUTABLE = (tuple, frozenset, types.FunctionType, types.MethodType, types.BuiltinMethodType)


class Survey(NamedTuple):
    everything: list[Any]
    shared: list[Any]
    """The objects that can change, and that something other than the root leads to."""
    nbytes: int
    """Of the arrays that are not shared."""

    @property
    def is_complete(self) -> bool:
        return len(self.everything) < objects.MOST_OBJECTS

    @property
    def shares_only_data(self) -> bool:
        """Whether any change would show. A solver may keep its state behind a pointer."""
        return self.is_complete and all(map(_is_data, self.shared))

    @property
    def is_transparent(self) -> bool:
        kinds = {kind_of(type(value)) for value in self.everything}
        return self.shares_only_data and Kind.OPAQUE not in kinds


def survey(root: Any) -> Survey:
    """As a garbage collector does, this compares reference counts with the references in sight."""
    found = [*objects.walk([root], _contents), object()]
    inside = collections.Counter(id(part) for value in found for part in objects.references(value))
    # The last object has no references but those that counting itself makes.
    *extra, unavoidable = [sys.getrefcount(value) - inside[id(value)] for value in found]
    del found[-1]
    held = [
        x for x, n in zip(found[1:], extra[1:], strict=True) if n > unavoidable or _is_foreign(x)
    ]
    outside = {id(value): value for value in objects.walk(held, _contents)}
    arrays = [x for x in found if isinstance(x, np.ndarray) and id(x) not in outside]
    nbytes = sum(x.nbytes for x in arrays if x.base is None)
    # A read-only array counts too: its owner may unlock it for each write.
    return Survey(found, [x for x in outside.values() if not isinstance(x, _IMMUTABLE)], nbytes)


def _contents(value: Any) -> list[Any]:
    parts = objects.references(value)
    if isinstance(value, types.FunctionType) and not objects.is_library_code(value):
        parts += map(value.__globals__.get, value.__code__.co_names)
    return parts


def _is_foreign(value: Any) -> bool:
    """Whether it is an array on memory that NumPy does not manage, such as a C library's."""
    is_array = isinstance(value, np.ndarray)
    return is_array and not value.flags.owndata and not isinstance(value.base, np.ndarray)


def _is_data(value: Any) -> bool:
    if kind_of(type(value)) in (Kind.ARRAY, Kind.CONTAINER) or snapshots.is_sparse(value):
        return True
    return dataclasses.is_dataclass(value) and value.__dataclass_params__.frozen  # type: ignore[union-attr]


class Image:
    """The contents of some objects at one moment."""

    def __init__(self, values: Iterable[Any]) -> None:
        self._arrays, self._others = [], []
        for value in values:
            if not isinstance(value, np.ndarray):
                self._others.append((value, _contents(value)))
            elif not isinstance(value.base, np.ndarray):  # A view changes only with its base.
                array = np.asarray(value)
                self._arrays.append((array, snapshots.copy_of(array)))

    def is_current(self) -> bool:
        for value, then in self._others:
            now = _contents(value)
            # An attribute that was added, as by a cache, overwrites nothing.
            has_grown = len(now) > len(then) and kind_of(type(value)) is Kind.INSTANCE
            if not (has_grown or len(now) == len(then)) or not all(map(operator.is_, now, then)):
                return False
        return all(snapshots.same_bits(*pair) for pair in self._arrays)
