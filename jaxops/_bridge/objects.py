"""Walking the objects that a Python object leads to."""

import collections
import enum
import functools
import gc
import logging
import pathlib
import sysconfig
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

MOST_OBJECTS = 50_000
"""A walk ends after this many, since a stray reference can lead to the whole heap."""


class PrivateState:
    """Base of objects that the bridge does not look inside.

    An adapter that puts one on `ctx` promises that no other call changes it, and that a rule can
    use it again. It is never sent to another process.
    """

    __slots__ = ()

    def __reduce__(self) -> Any:
        raise TypeError(f"a {type(self).__name__} belongs to one process")


class Kind(enum.Enum):
    CONSTANT = "Nothing in it changes, or it is code."
    ARRAY = "A NumPy array."
    FUNCTION = "A Python function."
    CONTAINER = "A built-in type whose whole state is the objects that it refers to."
    INSTANCE = "An object of a Python class, whose whole state is its attributes."
    OPAQUE = "An object with state that Python cannot see."


_CONSTANTS = (
    *(type(None), int, float, complex, str, bytes, range, slice, enum.Enum, pathlib.PurePath),
    *(type, types.ModuleType, types.CodeType, types.FrameType, logging.Logger),
    *weakref.ProxyTypes,
    *(np.generic, np.dtype, np.ufunc, jax.Array, jax.tree_util.PyTreeDef, PrivateState),
)
_CONTAINERS = (
    *(tuple, list, dict, set, frozenset, collections.deque, types.SimpleNamespace),
    *(types.CellType, types.MethodType, types.BuiltinMethodType, functools.partial),
)
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def _by_class[T](fn: Callable[[type], T]) -> Callable[[type], T]:
    return functools.lru_cache(1024)(fn)


@_by_class
def kind_of(cls: type) -> Kind:
    if issubclass(cls, jax.core.Tracer):
        return Kind.OPAQUE
    for bases, kind in (
        (_CONSTANTS, Kind.CONSTANT),
        (np.ndarray, Kind.ARRAY),
        (types.FunctionType, Kind.FUNCTION),
        (_CONTAINERS, Kind.CONTAINER),
    ):
        if issubclass(cls, bases):
            return kind
    return Kind.OPAQUE if any(map(_is_native, cls.__mro__[:-1])) else Kind.INSTANCE


def _is_native(cls: type) -> bool:
    is_python = cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
    return not is_python or isinstance(vars(cls).get("__new__"), types.BuiltinMethodType)


@_by_class
def _slots(cls: type) -> list[Any]:
    members = (member for base in cls.__mro__ for member in vars(base).values())
    return [member for member in members if isinstance(member, types.MemberDescriptorType)]


def references(value: Any) -> list[Any]:
    """The objects that `value` itself holds, each as many times as it holds it."""
    kind = kind_of(type(value))
    if kind is Kind.ARRAY:
        items = value.ravel().tolist() if value.dtype == object and value.base is None else ()
        return [value.base, *gc.get_referents(value), *items]
    if kind is Kind.FUNCTION:
        return [value.__closure__, value.__defaults__, value.__kwdefaults__]
    if kind is Kind.INSTANCE:
        attributes = vars(value).values() if type(value).__dictoffset__ else ()
        return [*(slot_value(slot, value) for slot in _slots(type(value))), *attributes]
    return [] if kind is Kind.CONSTANT else gc.get_referents(value)


def slot_value(slot: Any, value: Any) -> Any:
    try:
        return slot.__get__(value)
    except AttributeError:  # Not assigned yet.
        return None


def is_library_code(fn: types.FunctionType) -> bool:
    """A library's globals lead to all of the library, and to nothing of the user's."""
    return fn.__code__.co_filename.startswith(_LIBRARIES)


def walk(roots: Iterable[Any], parts: Callable[[Any], Iterable[Any]]) -> Iterator[Any]:
    """Each object that is not a constant, once, from `roots` through `parts`. Nearest first."""
    seen: dict[int, Any] = {}  # Each is kept alive, so that its id stays its own.
    pending = collections.deque([roots])
    while pending:
        for value in pending.popleft():
            if kind_of(type(value)) is not Kind.CONSTANT and id(value) not in seen:
                if len(seen) == MOST_OBJECTS:
                    return
                seen[id(value)] = value
                yield value
                pending.append(parts(value))
