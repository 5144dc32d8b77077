"""Walking the Python objects that a module or function can reach."""

import collections
import contextlib
import functools
import site
import sys
import sysconfig
import types
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import numpy as np
import torch

_ATOMS = (int, float, complex, str, bytes, type(None), types.ModuleType, np.generic)
_OPAQUE_PACKAGES = (sys.stdlib_module_names | {"jax", "jaxlib", "jaxops", "numpy"}) - {"__main__"}
_OPEN_TYPES = (types.SimpleNamespace, collections.UserDict, collections.UserList)
_THREADING = ("_thread", "threading", "queue")
_LIBRARY_PATHS = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())


class Variables(MutableMapping[str, Any]):
    """Named slots that are not a dict's: closure cells, some globals, or a class's attributes."""

    def __init__(self, owner: Any, names: list[str]) -> None:
        self._owner, self._names = owner, names

    def _slot(self, name: str) -> tuple[Any, str]:
        if isinstance(self._owner, types.FunctionType):
            cells = self._owner.__closure__ or ()
            return cells[self._owner.__code__.co_freevars.index(name)], "cell_contents"
        return self._owner, name

    def __getitem__(self, name: str) -> Any:
        try:
            if isinstance(self._owner, dict):
                return self._owner[name]
            return getattr(*self._slot(name))
        except (AttributeError, ValueError):  # An empty slot or cell.
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: Any) -> None:
        if isinstance(self._owner, dict):
            self._owner[name] = value
        else:
            setattr(*self._slot(name), value)

    def __delitem__(self, name: str) -> None:
        if isinstance(self._owner, dict):
            del self._owner[name]
        else:
            delattr(*self._slot(name))

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._names if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def walk(
    root: Any, *, within: Callable[[Any], bool] = lambda value: True, into_code: bool = False
) -> Iterator[tuple[str, Any]]:
    """Each object that `root` reaches, with its shortest path. An object's attributes are a dict.

    Args:
        within: Whether to visit an object.
        into_code: Go on into the classes and globals of code that is not an installed library's.
    """
    seen, pending = {id(root): root}, collections.deque([("", root)])
    while pending:
        path, value = pending.popleft()
        yield path, value
        stores = list(_stores(value, into_code))
        parts = [(path, store) for store in stores] + list(_parts(path, value, into_code))
        for number, (part_path, part) in enumerate(parts):
            is_new = not isinstance(part, _ATOMS) and id(part) not in seen
            if is_new and (number < len(stores) or within(part)):
                seen[id(part)] = part  # Kept alive, so that its id stays its own.
                pending.append((part_path, part))


def items_of(container: Any) -> list[tuple[Any, Any]]:
    if isinstance(container, dict):
        return list(dict.items(container))
    return list(container.items() if isinstance(container, Variables) else enumerate(container))


def slots_of(kind: type) -> list[types.MemberDescriptorType]:
    bases = (base for base in kind.__mro__ if "__slots__" in vars(base))
    members = (member for base in bases for member in vars(base).values())
    return [member for member in members if type(member) is types.MemberDescriptorType]


def path_to(path: str, key: Any) -> str:
    """The name of an item, as PyTorch would give it where it can."""
    if key in ("_modules", "_parameters", "_buffers"):
        return path
    return f"{path}.{key}".lstrip(".") if isinstance(key, str) else f"{path}[{key!r}]"


def _stores(value: Any, into_code: bool) -> Iterator[Any]:
    """The mappings that hold an object's attributes and variables."""
    kind = type(value)
    if kind is types.FunctionType:
        cells = Variables(value, list(value.__code__.co_freevars))
        # A copied closure shares its plain variables with the original, whose owner may set them.
        held = [name for name, item in cells.items() if not isinstance(item, _ATOMS)]
        yield cells if into_code else Variables(value, held)
        if into_code and not _is_library(value.__module__):
            yield Variables(value.__globals__, sorted(_names_in(value.__code__)))
            yield vars(value)
    elif isinstance(value, type):
        if into_code and not _is_library(value.__module__):
            yield Variables(value, [name for name in vars(value) if not _is_code(value, name)])
    elif _has_open_attributes(value):
        with contextlib.suppress(TypeError):
            yield vars(value)
        if slots := [slot.__name__ for slot in slots_of(kind)]:
            yield Variables(value, slots)


def _parts(path: str, value: Any, into_code: bool) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | Variables | list | tuple | collections.deque):
        for key, item in items_of(value):
            if not isinstance(item, _ATOMS):
                yield path_to(path, key), item
    elif isinstance(value, types.FunctionType):
        yield from ((path, part) for part in (value.__defaults__, value.__kwdefaults__))
    elif isinstance(value, types.MethodType):
        yield from ((path, part) for part in (value.__self__, value.__func__))
    elif isinstance(value, functools.partial):
        yield from ((path, part) for part in (value.func, value.args, value.keywords))
    elif isinstance(value, staticmethod | classmethod | property):
        yield path, value.fget if isinstance(value, property) else value.__func__
    elif into_code and isinstance(value, type):
        if not _is_library(value.__module__):
            yield from ((path, part) for part in (*vars(value).values(), *value.__bases__))
    elif into_code:
        yield path, type(value)


def _has_open_attributes(value: Any) -> bool:
    """Whether setting an object's attributes back would leave it as it was."""
    if isinstance(value, torch.Tensor | Variables | torch.nn.modules.lazy.LazyModuleMixin):
        return False  # A lazy module changes its class as well.
    package = str(type(value).__module__).partition(".")[0]
    if package in _OPAQUE_PACKAGES and not isinstance(value, _OPEN_TYPES):
        return False
    # An object with a lock or a thread, such as a metrics writer, may be changing meanwhile.
    attributes = list(getattr(value, "__dict__", {}).values())
    return not any(type(item).__module__ in _THREADING for item in attributes)


def _is_code(kind: type, name: str) -> bool:
    return name.startswith(("__", "_abc_")) or hasattr(type(vars(kind)[name]), "__get__")


def _is_library(module: str | None) -> bool:
    file = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    return str(module).partition(".")[0] in _OPAQUE_PACKAGES or file.startswith(_LIBRARY_PATHS)


def _names_in(code: types.CodeType) -> set[str]:
    inner = (_names_in(c) for c in code.co_consts if isinstance(c, types.CodeType))
    return set(code.co_names).union(*inner)
