"""Carrying Flax NNX's updates out of a trace. A module may change only in its own trace."""

import contextlib
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jaxops._core.linear import replaced

Run = Callable[[Callable[[], Any]], Any]


def keeping_updates(run: Run, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """`run(lambda: fn(*args, **kwargs))`, where `run` traces its argument."""
    nnx = sys.modules.get("flax.nnx")
    if nnx is None:
        return run(lambda: fn(*args, **kwargs))
    if isinstance(fn, types.MethodType):
        args, fn = (fn.__self__, *args), fn.__func__

    def is_node(value: Any) -> bool:
        return isinstance(value, nnx.Pytree | nnx.Variable)

    def nodes_of(tree: Any) -> tuple[list[Any], Callable[[Any], Any]]:
        """A tree's NNX objects, and a function that puts others in their places."""
        structure: Any
        leaves, structure = jax.tree.flatten(tree, is_leaf=is_node)
        places = [i for i, leaf in enumerate(leaves) if is_node(leaf)]
        return [leaves[i] for i in places], lambda new: structure.unflatten(
            replaced(leaves, places, new)
        )

    nodes, with_nodes = nodes_of((fn, args, kwargs))
    if not nodes:
        with _explained():
            return run(lambda: fn(*args, **kwargs))
    tag = object()

    def split(value: Any) -> Any:
        with nnx.split_context(tag) as context:
            return context.split(value)

    def merge(parts: Any, is_inner: bool) -> Any:
        with nnx.merge_context(tag, is_inner) as context:
            return context.merge(*parts)

    def pure() -> Any:
        fn, args, kwargs = with_nodes(own := merge(before, is_inner=True))
        returned, with_returned = nodes_of(fn(*args, **kwargs))
        slots = with_returned([_Slot() for _ in returned])
        return split((own, returned)), slots

    with _explained(), nnx.update_context(tag):
        before = split(nodes)
        after, result = run(pure)
        returned = iter(merge(after, is_inner=False)[1])
    return jax.tree.map(lambda leaf: next(returned) if isinstance(leaf, _Slot) else leaf, result)


class _Slot:
    """The place of an NNX object in a result."""


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except sys.modules["flax.errors"].TraceContextError as error:
        error.add_note(
            "jaxops.accelerate keeps the updates of modules that are arguments of its function, "
            "but not of one that it closes over. "
            "Write accelerate(lambda model, x: model(x))(model, x)."
        )
        raise
