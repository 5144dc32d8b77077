"""Copying a module so that nothing in the copy reaches the original."""

import copy
import functools
import operator
import types
from collections.abc import Iterator
from typing import Any

import torch

from jaxops.torch._objects import items_of

_DEPTH = 5


def copy_module(module: torch.nn.Module, memo: dict[int, Any]) -> torch.nn.Module:
    """`copy.deepcopy`, which alone would leave lambdas and hooks closed over the original."""
    functions = set(_functions(_attributes(module), _DEPTH))
    result = copy.deepcopy(module, memo)
    # The rest may be shared with the original, and must not be written to.
    copies = set(map(id, memo.values()))
    copies |= set(map(id, _attributes(result))) - set(map(id, _attributes(module)))
    for fn in functions:
        cells = tuple(c if _is_shared(c) else types.CellType() for c in fn.__closure__ or ())
        twin = types.FunctionType(fn.__code__, fn.__globals__, fn.__name__, None, cells)
        memo[id(fn)] = functools.update_wrapper(twin, fn)

    def moved(value: Any, depth: int = _DEPTH) -> Any:
        """What stands for `value` in the copy. `deepcopy` never looks a function up in `memo`."""
        value = memo.get(id(value), value)
        if depth and isinstance(value, tuple):
            items = [moved(item, depth - 1) for item in value]
            if all(map(operator.is_, items, value)):
                return value
            return memo.setdefault(id(value), tuple.__new__(type(value), items))
        if not depth or id(value) not in copies:
            return value
        if isinstance(value, functools.partial):
            parts = [moved(part, depth) for part in (value.func, value.args, value.keywords)]
            value.__setstate__((*parts, vars(value)))  # type: ignore[attr-defined]
        elif isinstance(value, dict | list):
            for key, item in items_of(value):
                if (new := moved(item, depth - 1)) is not item:
                    value[key] = new
        return value

    moved(tuple(_attributes(result)))
    for fn in functions:
        twin, cells = memo[id(fn)], fn.__closure__ or ()
        twin.__defaults__ = moved(fn.__defaults__)
        twin.__kwdefaults__ = {k: moved(v) for k, v in (fn.__kwdefaults__ or {}).items()}
        for old, new in zip(cells, twin.__closure__ or (), strict=True):
            if new is not old:
                new.cell_contents = moved(old.cell_contents)
    return result


def _attributes(module: torch.nn.Module) -> list[dict[str, Any]]:
    return [vars(part) for part in module.modules()]


def _functions(value: Any, depth: int) -> Iterator[types.FunctionType]:
    inside: Any = ()
    if isinstance(value, types.FunctionType):
        yield value
        inside = [item for cell in value.__closure__ or () for item in _contents(cell)]
    elif isinstance(value, functools.partial):
        inside = [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, dict | list | tuple):
        inside = value.values() if isinstance(value, dict) else value
    for item in inside if depth else ():
        yield from _functions(item, depth - 1)


def _is_shared(cell: types.CellType) -> bool:
    """A plain value cannot lead to the module, and a `nonlocal` may yet change it."""
    return all(isinstance(value, int | float | str | None) for value in _contents(cell))


def _contents(cell: types.CellType) -> list[Any]:
    try:
        return [cell.cell_contents]
    except ValueError:  # Not assigned yet.
        return []
