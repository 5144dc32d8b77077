"""Copying a module so that nothing in the copy reaches the original."""

import copy
import functools
import types
from collections.abc import Iterator
from typing import Any

import torch


def copy_module(module: torch.nn.Module, memo: dict[int, Any]) -> torch.nn.Module:
    """`copy.deepcopy`, which alone would leave lambdas and hooks closed over the original."""
    stores = [vars(part) for part in module.modules()]
    functions = {id(fn): fn for fn in _functions(stores, depth=5)}
    for key, fn in functions.items():
        cells = tuple(c if _is_shared(c) else types.CellType() for c in fn.__closure__ or ())
        twin = types.FunctionType(fn.__code__, fn.__globals__, fn.__name__, None, cells)
        memo[key] = functools.update_wrapper(twin, fn)
    result = copy.deepcopy(module, memo)

    def moved(value: Any) -> Any:
        return memo.get(id(value), value)

    for key, fn in functions.items():
        twin, cells = memo[key], fn.__closure__ or ()
        twin.__defaults__ = tuple(map(moved, fn.__defaults__ or ()))
        twin.__kwdefaults__ = {k: moved(v) for k, v in (fn.__kwdefaults__ or {}).items()}
        for old, new in zip(cells, twin.__closure__ or (), strict=True):
            if new is not old:
                new.cell_contents = moved(old.cell_contents)
    return result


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
