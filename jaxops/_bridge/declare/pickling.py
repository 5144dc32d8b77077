"""Pickling an op as a function is pickled: by name where that works, and otherwise by value.

Which of those a pickler does is its own decision, and it tells no `__reduce__`. So an op that has
a name keeps two functions under it, and lets the pickler decide about those.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any


def reduce(op: Any, definition: Any) -> tuple[Any, ...]:
    """The value for `__reduce__`. Its state is a function that returns the op's definition."""
    module, name = getattr(op, "__module__", ""), getattr(op, "__qualname__", "")
    if _look_up(module, name) is not op:
        return object.__new__, (type(op),), functools.partial(_identity, definition)
    return _find_or_make, (type(op), op._locator), op._contents


def install(op: Any, definition: Any) -> None:
    """Give `op` the two functions. The locator holds nothing, so a rule may refer to its own op."""
    for attribute, fn in (("_locator", lambda: None), ("_contents", lambda: definition)):
        fn.__module__ = getattr(op, "__module__", "")
        fn.__qualname__ = f"{getattr(op, '__qualname__', '')}.{attribute}"
        setattr(op, attribute, fn)


def _identity(value: Any) -> Any:
    return value


def _look_up(module: str, name: str) -> Any:
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    return found


def _find_or_make(cls: type, locator: Callable[[], None]) -> Any:
    op = _look_up(locator.__module__, locator.__qualname__.rpartition(".")[0])
    return op if getattr(op, "_locator", None) is locator else object.__new__(cls)
