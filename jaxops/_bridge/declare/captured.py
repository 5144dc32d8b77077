"""Finding traced values that user code would reach other than through its inputs.

JAX cannot see such a use. It would call the gradient zero, and might drop the call that would fail.
"""

import functools
import inspect
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jaxops._core.jax_internals import is_eager

_PLAIN = (int, float, str, np.ndarray, np.generic)


def refuse_in_function(fn: Any) -> None:
    if is_eager():
        return
    for name, value in _variables(fn) if inspect.isfunction(fn) else [("its own state", fn)]:
        if holds_tracer(value):
            raise TypeError(
                f"the function closes over {name}, which holds a value that JAX is tracing. Pass "
                "that as a positional argument, or close over only the parts that are not traced."
            )


def refuse_in_statics(values: dict[str, Any]) -> None:
    for name, value in values.items():
        if isinstance(value, jax.Array) or (not is_eager() and holds_tracer(value)):
            raise TypeError(
                f"the keyword `{name}` holds a JAX array. Keywords are static, so it could be "
                "neither traced nor differentiated. Make it a positional parameter, or pass a "
                "Python number or a NumPy array."
            )


def holds_tracer(root: Any) -> bool:
    """Search pytrees and closures, and one object's attributes: further could be the whole heap."""
    seen, pending = {}, [(root, False)]
    while pending:
        value, in_object = pending.pop()
        if isinstance(value, jax.core.Tracer):
            return True
        if (id(value), in_object) in seen or inspect.ismodule(value) or inspect.isclass(value):
            continue
        seen[id(value), in_object] = value  # Kept alive, so that its id stays its own.
        parts = _parts(value)
        if parts is None and not in_object:
            parts, in_object = getattr(value, "__dict__", {}).values(), True
        pending += [(part, in_object) for part in parts or () if not isinstance(part, _PLAIN)]
    return False


def _parts(value: Any) -> Iterable[Any] | None:
    if isinstance(value, dict):  # JAX could not flatten one whose keys do not sort.
        return value.values()
    if inspect.isfunction(value):
        return [variable for _, variable in _variables(value)]
    if inspect.ismethod(value):
        return value.__self__, value.__func__
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    children = jax.tree.leaves(value, is_leaf=lambda node: node is not value)
    return None if len(children) == 1 and children[0] is value else children


def _variables(fn: Any) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
        try:
            yield f"`{name}`", cell.cell_contents
        except ValueError:  # Not assigned yet, as when an op calls itself.
            continue
