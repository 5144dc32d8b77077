"""Calling user code with flat arrays, and reading flat arrays from what it returns."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.tree_util import PyTreeDef

from jaxops._bridge.call import Argument, Call
from jaxops._bridge.signature import Shape

_LEAF = jax.tree.structure(0)


def input_shapes(call: Call, batch: Shape) -> Any:
    return call.layout.in_tree.unflatten((*batch, *spec.shape) for spec in call.layout.inputs)


def invoker(call: Call, batch: Shape) -> Callable[..., Any]:
    """User code as a function of `call.passed`, then `ctx` and `out` where it takes them.

    `batch` has the batch axes that it sees. The usual rule needs no wrapper, and gets none.
    """
    extras = [name for name in ("ctx", "out") if name in call.rule.provided]
    constants, getters, keyword_getters = {}, [], {}
    start = 0
    for argument in call.arguments:
        if argument.source == "input_shapes":
            argument = Argument(argument.keyword, "constant", input_shapes(call, batch))
        # Numba binds keywords by their order, so it is given none.
        keyword = None if call.rule.is_numba else argument.keyword
        if argument.source == "constant" and keyword:
            constants[keyword] = argument.value
            continue
        if argument.source in extras:
            getter: Any = len(call.passed) + extras.index(argument.source)
        else:
            getter = _getter(argument, start)
            start += len(argument.slots)
        if keyword:
            keyword_getters[keyword] = getter
        else:
            getters.append(getter)

    fn = functools.partial(call.rule.fn, **constants) if constants else call.rule.fn
    if not keyword_getters and getters == list(range(len(getters))):
        return fn

    def invoke(*values: Any) -> Any:
        return fn(
            *[values[g] if type(g) is int else g(values) for g in getters],
            **{k: values[g] if type(g) is int else g(values) for k, g in keyword_getters.items()},
        )

    return invoke


def _getter(argument: Argument, start: int) -> int | Callable[[Sequence[Any]], Any]:
    value, stop = argument.value, start + len(argument.slots)
    if argument.source == "constant":
        return lambda _: value
    return start if value == _LEAF else lambda values: value.unflatten(values[start:stop])


def returned_tree(call: Call) -> PyTreeDef:
    """The structure of what user code returns, or is given as `out`. One gradient is bare."""
    if call.rule.kind != "backward":
        return call.layout.out_tree
    trees = call.layout.in_tree.children()
    return trees[0] if len(trees) == 1 else call.layout.in_tree


def reader(call: Call) -> Callable[[Any], Sequence[Any]]:
    """A function from what user code returned to one value, or `None`, for each of its arrays."""
    tree = returned_tree(call)
    trees = call.layout.in_tree.children()
    is_backward = call.rule.kind == "backward"
    fewest = call.layout.given

    def read(result: Any) -> Sequence[Any]:
        try:
            return _leaves(tree, result)
        except ValueError:
            pass
        if is_backward:
            gradients = result if type(result) in (tuple, list) else (result,)
            if fewest <= len(gradients) <= len(trees):
                padded = (*gradients, *[None] * (len(trees) - len(gradients)))
                try:
                    return _leaves(call.layout.in_tree, padded)
                except ValueError:
                    pass
        raise ValueError(_wrong_structure(call, result))

    return read


def _leaves(tree: PyTreeDef, value: Any) -> Sequence[Any]:
    if tree == _LEAF:
        if type(value) is tuple:
            raise ValueError
        return (value,)
    if value is None or not tree.num_leaves:
        return (None,) * tree.num_leaves
    try:
        return tree.flatten_up_to(value)
    except ValueError:  # Perhaps only a list for a tuple, or None for a whole subtree.
        parts = tree.children()
        level: PyTreeDef = jax.tree.structure(value, is_leaf=lambda node: node is not value)
        nodes = level.node_data(), tree.node_data()
        sequences = all(node is not None and issubclass(node[0], tuple | list) for node in nodes)
        if not sequences and nodes[0] != nodes[1]:
            raise
        items = level.flatten_up_to(value)
        return [
            leaf for part, item in zip(parts, items, strict=True) for leaf in _leaves(part, item)
        ]


def _wrong_structure(call: Call, result: Any) -> str:
    expected = returned_tree(call).unflatten(spec.label.strip("`") for spec in call.returned)
    if isinstance(result, tuple | list):
        found = f"a {type(result).__name__} of {len(result)}"
    elif isinstance(result, dict):
        found = f"a dict with the keys {list(result)}"
    else:
        found = f"one {type(result).__name__}"
    if call.rule.kind == "backward":
        return (
            f"{call.where}: returned {found}, but the inputs are {expected!r}. Return one "
            "gradient for each input, in the same structure, with None for any that is not needed."
        )
    return (
        f"{call.where}: returned {found}, but the op declares {expected!r}. Return that structure, "
        "or declare the results with `signature`, `out_dtype` or `infer`."
    )
