"""Every place in which a module holds a weight, so that a call's weight can go there."""

import collections
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from jaxops.torch._module_copy import View
from jaxops.torch._objects import Variables, items_of

Maker = Callable[[Sequence[torch.Tensor]], Any]


class Slot(NamedTuple):
    container: Any
    key: Any
    original: Any
    make: Maker
    """What goes there, from a call's weights."""


def find_slots(
    objects: Iterable[tuple[str, Any]],
    weights: Sequence[torch.Tensor],
    views: Iterable[tuple[torch.Tensor, View]],
) -> Iterator[Slot]:
    """The slots in the containers among `objects`. A tied weight has several."""
    makers: dict[int, Maker] = {id(t): operator.itemgetter(i) for i, t in enumerate(weights)}
    makers |= {id(tensor): functools.partial(_view, view) for tensor, view in views}
    for _, container in objects:
        if isinstance(container, dict | Variables | list | collections.deque):
            for key, value in items_of(container):
                if make := _maker(value, makers):
                    yield Slot(container, key, value, make)


def _view(view: View, weights: Sequence[torch.Tensor]) -> torch.Tensor:
    return view.of(weights[view.weight])


def _maker(value: Any, makers: Mapping[int, Maker]) -> Maker | None:
    """A tuple or a partial cannot change, so one that holds a weight is built anew."""
    if isinstance(value, functools.partial):
        make = _maker((value.args, tuple(value.keywords.items())), makers)
        return None if make is None else lambda weights: _partial(value.func, *make(weights))
    if not isinstance(value, tuple):
        return makers.get(id(value))
    parts = [(_maker(item, makers), item) for item in value]
    if not any(part for part, _ in parts):
        return None
    build = getattr(value, "_make", tuple)
    return lambda weights: build(part(weights) if part else item for part, item in parts)


def _partial(func: Callable[..., Any], args: Any, keywords: Any) -> Callable[..., Any]:
    return functools.partial(func, *args, **dict(keywords))
