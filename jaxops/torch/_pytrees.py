"""Results as JAX pytrees: dataclasses, Hugging Face outputs and caches keep their type."""

import collections
import contextlib
import dataclasses
import functools
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
import torch
from jax.tree_util import GetAttrKey, PyTreeDef

from jaxops.torch._constants import Constant, is_label, is_record
from jaxops.torch._tensors import to_tensor

_ARRAYS = (torch.Tensor, jax.Array, np.ndarray)
_CHILDREN = "_jaxops_children"
"""On a record whose arrays JAX has replaced with other things, the attributes that held them."""


def flatten_result(result: Any) -> tuple[list[torch.Tensor], PyTreeDef]:
    """The tensors that PyTorch code returned, and a structure that JAX knows."""
    leaves, tree = jax.tree.flatten(result)
    for leaf in leaves:
        if not isinstance(leaf, torch.Tensor):
            return jax.tree.flatten(_as_pytree(result))
    return leaves, tree


def _as_pytree(result: Any) -> Any:
    return jax.tree.map(_opened, result)


def _opened(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return leaf
    if isinstance(leaf, numbers.Number | np.ndarray | np.generic):
        return to_tensor(np.array(leaf))
    if isinstance(leaf, Mapping) and not dataclasses.is_dataclass(leaf):
        return _as_pytree(dict(leaf))
    if isinstance(leaf, tuple) and hasattr(leaf, "n_fields"):  # As from torch.sort.
        return _named_tuple(type(leaf))(*_as_pytree(tuple(leaf)))
    # An object of NumPy arrays alone, such as a sparse matrix, is some other library's.
    is_foreign = holds(leaf, np.ndarray) and not holds(leaf, torch.Tensor)
    if dataclasses.is_dataclass(type(leaf)) or (is_record(leaf) and not is_foreign):
        register(type(leaf))
        return _as_pytree(leaf)
    raise TypeError(
        f"the result holds a {type(leaf).__name__}. Return tensors, or tuples, lists, dicts and "
        "dataclasses of them."
    )


@functools.cache
def _named_tuple(kind: Any) -> Any:
    return collections.namedtuple(kind.__name__, kind.__match_args__)


def can_register(value: Any) -> bool:
    return is_record(value) or dataclasses.is_dataclass(type(value))


def register(kind: type) -> None:
    """Make a dataclass or a record a pytree node, unless it is one."""
    with contextlib.suppress(ValueError):
        jax.tree_util.register_pytree_with_keys(kind, _flatten, _unflatten)


def holds(value: Any, kinds: Any, parents: tuple[int, ...] = ()) -> bool:
    """Whether `value` is of one of `kinds`, or has one among its items or attributes."""
    if isinstance(value, kinds):
        return True
    if isinstance(value, tuple | list | dict):
        parts = value.values() if isinstance(value, dict) else value
    elif can_register(value):
        parts = _attributes(value).values()
    else:
        return False
    return id(value) not in parents and any(holds(p, kinds, (*parents, id(value))) for p in parts)


@dataclasses.dataclass(frozen=True)
class _Layout:
    """All that a node has beside its children."""

    kind: type
    names: tuple[str, ...]
    children: tuple[str, ...]
    constants: Constant

    def __reduce__(self) -> tuple[Any, ...]:
        return _registered_layout, (self.kind, self.names, self.children, self.constants)


def _registered_layout(kind: type, *parts: Any) -> _Layout:
    register(kind)  # Another process must know the type before it unpickles a structure.
    return _Layout(kind, *parts)


def _attributes(node: Any) -> dict[str, Any]:
    fields = dataclasses.fields(node) if dataclasses.is_dataclass(node) else ()
    declared = {f.name: getattr(node, f.name) for f in fields if hasattr(node, f.name)}
    return declared | getattr(node, "__dict__", {})


def _flatten(node: Any) -> tuple[list[tuple[GetAttrKey, Any]], _Layout]:
    attributes = _attributes(node)
    if dataclasses.is_dataclass(node):
        children = [name for name, value in attributes.items() if not is_label(value)]
    else:  # A cache's lengths and flags steer its code, so they stay Python values.
        known = attributes.pop(_CHILDREN, ())
        children = [n for n, value in attributes.items() if n in known or holds(value, _ARRAYS)]
    constants = {name: value for name, value in attributes.items() if name not in children}
    layout = _Layout(type(node), tuple(attributes), tuple(children), Constant(constants, True))
    return [(GetAttrKey(name), attributes[name]) for name in children], layout


def _unflatten(layout: _Layout, children: Iterable[Any]) -> Any:
    """No constructor runs, since it might check or convert what JAX passes for arrays."""
    kind: Any = layout.kind
    values = layout.constants.copy() | dict(zip(layout.children, children, strict=True))
    node = kind.__new__(kind)
    for name in layout.names:
        if hasattr(node, "__dict__") and not hasattr(getattr(kind, name, None), "__set__"):
            vars(node)[name] = values[name]
        else:
            object.__setattr__(node, name, values[name])
        if isinstance(node, dict) and values[name] is not None:  # ModelOutput holds each twice.
            node[name] = values[name]
    is_evident = all(holds(values[name], _ARRAYS) for name in layout.children)
    if not (is_evident or dataclasses.is_dataclass(kind)):
        vars(node)[_CHILDREN] = layout.children
    return node
