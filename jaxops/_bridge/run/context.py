"""`ctx`: the object on which a forward call leaves things for its rules."""

import collections
import sys
from typing import Any, NoReturn

import numpy as np

from jaxops._bridge.objects import Kind, kind_of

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
    for value in {"": object()}.values():
        count = sys.getrefcount(value)
    return count


_UNSHARED = _references_to_a_lone_value()


def freeze(ctx: Context) -> int | None:
    """Make `ctx` and its arrays read-only.

    Returns their bytes, where it holds only numbers and arrays that nothing else refers to.
    """
    attributes, nbytes = ctx.__dict__, 0
    ctx.__class__ = FrozenContext
    for value in attributes.values():
        if type(value) is np.ndarray and sys.getrefcount(value) == _UNSHARED:
            if value.flags.owndata and not value.dtype.hasobject:
                value.setflags(False)
                nbytes += value.nbytes
                continue
        elif type(value) in _SCALARS:
            continue
        attributes.update({name: _read_only(item, 4) for name, item in attributes.items()})
        return None
    return nbytes


def _read_only(value: Any, depth: int) -> Any:
    """`value` in new containers, with read-only views for arrays."""
    kind = type(value)
    if kind_of(kind) is Kind.ARRAY:
        value = value.view()  # The array itself may be in use elsewhere.
        value.setflags(False)
    elif depth and kind in _MUTABLE:
        value = value.copy()
        if kind is not set:
            for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
                value[key] = _read_only(item, depth - 1)
    elif depth and (kind is tuple or (isinstance(value, tuple) and hasattr(value, "_make"))):
        value = getattr(value, "_make", tuple)([_read_only(x, depth - 1) for x in value])
    return value
