"""Noticing and undoing what code does to Python objects."""

import collections
import itertools
import operator
import pickle
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from jaxops.torch._objects import Variables, items_of, path_to

_LARGEST_ARRAY = 16 << 20  # In bytes. A larger one is data, and too costly to copy.
_ABSENT = object()
# Keys look after these, and putting one back would hide a draw.
_GLOBAL_GENERATORS = (
    torch.default_generator,
    *map(operator.attrgetter("__self__"), (random.random, np.random.rand)),
)


class _Hidden(NamedTuple):
    """How to read and write state that is in no attribute."""

    read: Callable[[Any], Any]
    write: Callable[[Any, Any], Any]


_HIDDEN = {
    np.ndarray: _Hidden(np.copy, np.copyto),
    np.random.Generator: _Hidden(
        lambda rng: rng.bit_generator.state,
        lambda rng, state: setattr(rng.bit_generator, "state", state),
    ),
    np.random.RandomState: _Hidden(
        lambda rng: rng.get_state(legacy=False), np.random.RandomState.set_state
    ),
    random.Random: _Hidden(random.Random.getstate, random.Random.setstate),
    torch.Generator: _Hidden(
        lambda rng: rng.get_state().numpy(),
        lambda rng, state: rng.set_state(torch.from_numpy(state)),
    ),
}


class Snapshot:
    """What the containers among `objects`, from `walk`, hold now.

    Args:
        hidden: Also copy the values in NumPy arrays and the state of generators.
    """

    def __init__(self, objects: Iterable[tuple[str, Any]], hidden: bool = False) -> None:
        self._containers, self._hidden = [], []
        for path, value in objects:
            if isinstance(value, dict | Variables | list | set | collections.deque):
                self._containers.append((path, value, items_of(value)))
            elif hidden and type(value) in _HIDDEN and _is_worth_copying(value):
                self._hidden.append((path, value, _HIDDEN[type(value)].read(value)))
        # Live views, so that the usual case, where nothing changed, is checked without a loop here.
        views = [_values(container) for _, container, _ in self._containers]
        self._empty = [view for view in views if not len(view)]
        self._filled = [view for view in views if len(view)]
        self._sizes = list(map(len, self._filled))
        self._values = list(itertools.chain.from_iterable(self._filled))

    def changes(self) -> dict[str, Any]:
        """The new value at each path that has one."""
        return {name: value for _, changes in self._changed() for name, value in changes.items()}

    def restore(self) -> set[str]:
        """Put everything back, and return the paths that had changed."""
        names: set[str] = set()
        for put_back, changes in list(self._changed()):
            put_back()
            names.update(changes)
        return names

    def _changed(self) -> Iterator[tuple[Callable[[], Any], dict[str, Any]]]:
        for path, value, state in self._hidden:
            read, write = _HIDDEN[type(value)]
            if (now := pickle.dumps(read(value))) != pickle.dumps(state):
                yield (lambda w=write, v=value, s=state: w(v, s)), {path: now}  # type: ignore[misc]
        if self._containers_are_intact():
            return
        for path, container, items in self._containers:
            if changes := _differences(path, container, items):
                yield (lambda c=container, i=items: _refill(c, i)), changes  # type: ignore[misc]

    def _containers_are_intact(self) -> bool:
        return (
            not any(self._empty)
            and list(map(len, self._filled)) == self._sizes
            and all(map(operator.is_, itertools.chain.from_iterable(self._filled), self._values))
        )


def _is_worth_copying(value: Any) -> bool:
    if not isinstance(value, np.ndarray):
        return value not in _GLOBAL_GENERATORS
    return value.flags.writeable and value.dtype != object and value.nbytes <= _LARGEST_ARRAY


def _values(container: Any) -> Any:
    if isinstance(container, dict):
        return dict.values(container)
    return container.values() if isinstance(container, Variables) else container


def _differences(path: str, container: Any, items: list[tuple[Any, Any]]) -> dict[str, Any]:
    before, now = dict(items), dict(items_of(container))
    keys = [k for k in before | now if before.get(k, _ABSENT) is not now.get(k, _ABSENT)]
    if isinstance(container, dict | Variables):
        return {path_to(path, key): now.get(key) for key in keys}
    return {path: list(container)} if keys else {}


def _refill(container: Any, items: list[tuple[Any, Any]]) -> None:
    if isinstance(container, dict | Variables):
        before, now = dict(items), dict(items_of(container))
        # A subclass, such as ModelOutput, may refuse deletion.
        bases = (collections.OrderedDict, dict, Variables)
        base: Any = next(base for base in bases if isinstance(container, base))
        for key in now.keys() - before.keys():
            base.__delitem__(container, key)
        for key, value in items:
            if now.get(key, _ABSENT) is not value:
                base.__setitem__(container, key, value)
    else:
        container.clear()
        add = container.update if isinstance(container, set) else container.extend
        add(value for _, value in items)
