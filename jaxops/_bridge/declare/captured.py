"""Finding traced values that user code would reach other than through its inputs.

JAX cannot see such a use. It would call the gradient zero, and might drop the call that would fail.
A function reaches what its variables hold: where it only reads attributes of one, or items under
constant keys, just those, and otherwise all of it.
"""

import collections
import dis
import functools
import inspect
import itertools
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax

from jaxops._bridge import objects
from jaxops._bridge.plan import Rule
from jaxops._core.jax_internals import is_live


class _Item(NamedTuple):
    key: Any


Path = tuple[str | _Item, ...]
"""A chain of attributes and items."""

_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT")
_KNOWN_WHILE_TRACING = ("shape", "dtype", "ndim", "size")
_FIELD: Any = type(_Item.key)
_DYNAMIC = object()
"""Stands for an attribute that only `__getattr__` could find."""


def refuse_tracers(rules: Iterable[Rule], statics: Mapping[Any, Any]) -> int:
    """Returns how many objects that took looking at."""
    search = _Search()
    for rule in rules:
        if search.finds([rule.fn], root=rule.fn):
            raise TypeError(
                f"its {rule.kind} function closes over a value that JAX is tracing, or reaches one "
                "through a global or an attribute. Pass it as a positional argument, or have "
                "the function read only attributes that are not traced."
            )
        for name, value in statics.items():
            if search.finds(search.through_parameter(rule.fn, name, value)):
                raise not_static(name)
    return search.count


def not_static(name: Any) -> TypeError:
    what = f"the static argument `{name}`" if isinstance(name, str) else "a leaf that is no number"
    return TypeError(
        f"{what} holds a JAX array. It is static, so the array could be neither traced nor "
        "differentiated. Make it a positional parameter, or pass a Python number or a NumPy array."
    )


class _Search:
    def __init__(self) -> None:
        self._methods: dict[tuple[int, int], Any] = {}
        self._root, self.count = None, 0

    def finds(self, values: Iterable[Any], root: Any = None) -> bool:
        self._root = root
        found = objects.walk(values, self._parts)
        return any(isinstance(value, jax.core.Tracer) and is_live(value) for value in found)

    def through_parameter(self, fn: Any, name: Any, value: Any) -> list[Any]:
        """What `fn` reaches of the `value` that it is given as `name`."""
        if not isinstance(fn, types.FunctionType) or name not in fn.__code__.co_varnames:
            return [value]
        return [self._follow(value, path) for path in _paths(fn.__code__).get(name, ())]

    def _parts(self, value: Any) -> Iterable[Any]:
        self.count += 1
        if isinstance(value, jax.core.Tracer):
            return ()
        if isinstance(value, types.FunctionType):
            paths = _paths(value.__code__)
            variables = dict(_closure(value))
            if value is self._root or not objects.is_library_code(value):
                scope = value.__globals__
                variables = {name: scope[name] for name in paths if name in scope} | variables
            used = [
                self._follow(v, path) for k, v in variables.items() for path in paths.get(k, ())
            ]
            return [*used, value.__defaults__, value.__kwdefaults__]
        if isinstance(value, types.MethodType) and isinstance(value.__func__, types.FunctionType):
            code = value.__func__.__code__
            # With `super()` or `*args`, the code has `self` without naming it.
            name = code.co_varnames[0] if code.co_argcount and "super" not in code.co_names else ""
            return [value.__func__, *self.through_parameter(value.__func__, name, value.__self__)]
        is_compiled = objects.kind_of(type(value)) is objects.Kind.OPAQUE and callable(value)
        if is_compiled and "__wrapped__" in getattr(value, "__dict__", ()):
            return [value.__wrapped__]  # Its other attributes lead to a whole compiler.
        return objects.references(value)

    def _follow(self, value: Any, path: Path) -> Any:
        """What is at `path`, or the last object on the way where going on would run code."""
        for name in path:
            if isinstance(value, jax.core.Tracer):
                return None if name in _KNOWN_WHILE_TRACING else value
            if objects.kind_of(type(value)) is objects.Kind.ARRAY:
                break
            if isinstance(name, _Item):
                if type(value) not in (dict, list, tuple):
                    break
                try:
                    value = value[name.key]
                except (LookupError, TypeError):
                    break
                continue
            own = vars(value) if type(value).__dictoffset__ else {}
            member = own[name] if name in own else inspect.getattr_static(value, name, _DYNAMIC)
            if name in own or isinstance(value, type):
                value = member
            elif isinstance(member, types.MemberDescriptorType | _FIELD):
                value = objects.slot_value(member, value)
            elif isinstance(member, staticmethod):
                return member.__func__
            elif isinstance(member, classmethod):
                return self._bound(member.__func__, type(value))
            elif isinstance(member, types.FunctionType):
                return self._bound(member, value)
            elif type(member) is property and member.fget is not None:
                return self._bound(member.fget, value)
            elif member is _DYNAMIC or hasattr(type(member), "__get__"):
                break
            else:
                value = member
        return value

    def _bound(self, fn: Any, value: Any) -> types.MethodType:
        """The same object each time, so that the walk ends where methods call each other."""
        return self._methods.setdefault((id(fn), id(value)), types.MethodType(fn, value))


def _closure(fn: types.FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # Not assigned yet, as when an op calls itself.
            continue


@functools.lru_cache(4096)
def _paths(code: types.CodeType) -> dict[str, set[Path]]:
    """For each variable, the paths that the code reads. `()` is any other use."""
    paths = collections.defaultdict(set)
    cells = {*code.co_cellvars, *code.co_freevars}
    chain: list[Any] = []
    instructions = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    pairs = itertools.pairwise([*instructions, instructions[0]])
    for instruction, following in pairs:
        opname, name = instruction.opname, instruction.argval
        is_subscript = following.opname == "BINARY_SUBSCR" or following.argrepr == "[]"
        if chain and is_subscript and opname in _CONSTANTS:
            chain.append(_Item(name))
            next(pairs)
            continue
        if chain and opname == "LOAD_ATTR":
            chain.append(name)
            continue
        if chain and opname != "STORE_ATTR":
            paths[chain[0]].add(tuple(chain[1:]))
        chain = []
        if "LOAD_FAST" in opname:
            # Python may merge two loads. Loading a cell itself only hands it to a nested function.
            *others, name = name if isinstance(name, tuple) else (name,)
            for other in set(others) - cells:
                paths[other].add(())
            chain = [] if name in cells else [name]
        elif opname in _LOADS:
            chain = [name]
    for nested in filter(inspect.iscode, code.co_consts):
        for name, found in _paths(nested).items():
            paths[name] |= found
    return dict(paths)
