"""`ctx`: the object on which a forward call leaves things for its rules."""

import collections
import gc
import sys
from collections.abc import Iterable
from typing import Any, NoReturn

import numpy as np

from jaxops._bridge.objects import Kind, PrivateState, kind_of

_MUTABLE = {list, dict, set, collections.deque, collections.OrderedDict, collections.defaultdict}
_SCALARS = {type(None), bool, int, float, complex, str, np.float32, np.float64}


class Context:
    """Holds, as attributes, whatever one forward call saves for its backward."""


class FrozenContext(Context):
    """A `ctx` after its forward call. One may serve many backward calls, so none may change it."""

    def __getattr__(self, name: str) -> NoReturn:
        saved = ", ".join(vars(self)) or "nothing"
        raise AttributeError(f"ctx has no `{name}`; forward saved {saved}. Set ctx.{name} there.")

    def __setattr__(self, name: str, value: Any = None) -> NoReturn:
        raise AttributeError(f"ctx is read-only after forward. Keep `{name}` in a local variable.")

    __delattr__ = __setattr__


def _references_to_a_lone_value() -> int:
    for value in [object()]:
        count = sys.getrefcount(value)
    return count


_UNSHARED = _references_to_a_lone_value()


def freeze(ctx: Context, opaque: list[bool]) -> int | None:
    """Make `ctx` and its arrays read-only.

    Returns their bytes, if it is plain to see that nothing else refers to anything on it. For each
    object of hidden size, `opaque` gains whether it is an adapter's.
    """
    attributes, ctx.__class__ = ctx.__dict__, FrozenContext
    nbytes = _freeze_unshared(attributes.values(), opaque)
    if nbytes is None:
        attributes.update({name: _read_only(item, 4) for name, item in attributes.items()})
    return nbytes


def _freeze_unshared(values: Iterable[Any], opaque: list[bool]) -> int | None:
    nbytes = 0
    for value in values:
        kind, is_alone = type(value), sys.getrefcount(value) == _UNSHARED
        if kind is np.ndarray and is_alone and value.flags.owndata and not value.dtype.hasobject:
            value.setflags(False)
            nbytes += value.nbytes
        elif kind in _SCALARS:
            continue
        elif kind is tuple and is_alone and (inner := _freeze_unshared(value, opaque)) is not None:
            nbytes += inner
        elif issubclass(kind, PrivateState):
            opaque.append(True)
        elif is_alone and kind_of(kind) is Kind.OPAQUE and not gc.get_referents(value):
            opaque.append(False)
        else:
            return None
    return nbytes


def _read_only(value: Any, depth: int) -> Any:
    """`value` in new containers, with read-only views for arrays."""
    kind = type(value)
    if kind_of(kind) is Kind.ARRAY:
        value = value.view()  # The array itself may be in use elsewhere.
        value.setflags(False)
    elif kind is np.void:  # Unlike other scalars, a structured array's element is a view.
        value = value.copy()
    elif depth and kind in _MUTABLE:
        value = value.copy()
        if kind is not set:
            for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
                value[key] = _read_only(item, depth - 1)
    elif depth and (kind is tuple or (isinstance(value, tuple) and hasattr(value, "_make"))):
        value = getattr(value, "_make", tuple)([_read_only(x, depth - 1) for x in value])
    return value
