"""Copying a module so that nothing in the copy reaches the original."""

import collections
import contextlib
import copy
import functools
import operator
import types
from collections.abc import Collection
from typing import Any

import torch

from jaxops.torch._objects import slots_of

_PLAIN = int | float | str | None


def copy_module(module: torch.nn.Module, memo: dict[int, Any]) -> torch.nn.Module:
    """`copy.deepcopy`, which alone would leave lambdas and hooks closed over the original."""
    result = copy.deepcopy(module, memo)
    # Under its own id, the memo keeps the originals alive. Tensors may be shared with them.
    copies = [value for key, value in memo.items() if key != id(memo)]
    relinker = _Relinker(memo)
    for value in copies:
        if not isinstance(value, torch.Tensor):
            relinker.relink(value)
    return result


class _Relinker:
    """Gives copied objects functions of their own, which close over the copies."""

    def __init__(self, memo: dict[int, Any]) -> None:
        self._memo = memo

    def relink(self, value: Any) -> None:
        if isinstance(value, dict):
            self._relink_dict(value)
        elif isinstance(value, list | collections.deque):
            for index, item in enumerate(self._changed(value) or ()):
                value[index] = item
        elif isinstance(value, set) and (items := self._changed(value)):
            value.clear()
            value.update(items)
        with contextlib.suppress(TypeError):
            self._relink_dict(vars(value))
        for slot in slots_of(type(value)):
            with contextlib.suppress(AttributeError):  # It is empty.
                slot.__set__(value, self._moved(slot.__get__(value)))

    def _relink_dict(self, value: dict[Any, Any]) -> None:
        keys, items = list(value), list(dict.values(value))
        if new_keys := self._changed(keys):
            value.clear()
            value.update(zip(new_keys, items, strict=True))
        for key, item in zip(new_keys or keys, items, strict=True):
            if (new := self._moved(item)) is not item:
                value[key] = new

    def _changed(self, items: Collection[Any]) -> list[Any] | None:
        """What stands for each item, unless all stand for themselves."""
        moved = list(map(self._moved, items))
        return None if all(map(operator.is_, moved, items)) else moved

    def _moved(self, value: Any) -> Any:
        """What stands for `value` in the copy. What cannot be written to is made anew."""
        value = self._memo.get(id(value), value)
        # A copy, such as a tuple of functions, may itself have been made anew.
        if (known := self._memo.get(id(value))) is not None:
            return known
        new: Any
        match value:
            case types.FunctionType():
                return self._function(value)
            case tuple() if items := self._changed(value):
                new = tuple.__new__(type(value), items)
            case frozenset() if items := self._changed(value):
                new = type(value)(items)
            case types.MethodType() if items := self._changed((value.__func__, value.__self__)):
                new = types.MethodType(*items)
            case functools.partial() if items := self._changed((value.func, value.args)):
                new = copy.copy(value)
                new.__setstate__((*items, value.keywords, vars(value)))
            case _:
                return value
        return self._memo.setdefault(id(value), new)

    def _function(self, fn: types.FunctionType) -> types.FunctionType:
        defaults, keywords = fn.__defaults__ or (), fn.__kwdefaults__ or {}
        old = fn.__closure__ or ()
        if not old and all(isinstance(value, _PLAIN) for value in (*defaults, *keywords.values())):
            return fn
        cells = tuple(cell if _is_shared(cell) else types.CellType() for cell in old)
        twin = types.FunctionType(fn.__code__, fn.__globals__, fn.__name__, None, cells)
        # Before its cells are filled, which may lead back to it.
        self._memo[id(fn)] = self._memo[id(twin)] = functools.update_wrapper(twin, fn)
        twin.__defaults__ = self._moved(defaults)
        twin.__kwdefaults__ = {name: self._moved(value) for name, value in keywords.items()}
        for source, cell in zip(old, cells, strict=True):
            if cell is not source:
                cell.cell_contents = self._moved(source.cell_contents)
        return twin


def _is_shared(cell: types.CellType) -> bool:
    """A plain value cannot lead to the module, and a `nonlocal` may yet change it."""
    return all(isinstance(value, _PLAIN) for value in _contents(cell))


def _contents(cell: types.CellType) -> list[Any]:
    try:
        return [cell.cell_contents]
    except ValueError:  # Not assigned yet.
        return []
