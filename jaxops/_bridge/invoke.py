"""Calling user code with flat arrays, and reading flat arrays from what it returns."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from jaxops._bridge.call import Argument, Call
from jaxops._bridge.signature import Shape

_LEAF = jax.tree.structure(0)

Reader = Callable[[Any], Sequence[Any]]


def input_shapes(call: Call, batch: Shape) -> Any:
    return call.layout.in_tree.unflatten((*batch, *spec.shape) for spec in call.layout.inputs)


def invoker(
    call: Call, batch: Shape, prepare: Callable[[np.dtype], str] = lambda dtype: "{}"
) -> Callable[..., Any]:
    """User code as a function of `call.passed`, then `ctx` and `out` where it takes them.

    It ignores further arguments. `batch` has the batch axes that it sees. `prepare` gives the
    expression that an operand of some dtype goes through, in which `on_host` is its host dtype.

    The function is written out as source: a loop over its arguments would cost more than small
    user code does.
    """
    scope: dict[str, Any] = {"fn": call.rule.fn}

    def named(value: Any) -> str:
        scope[name := f"constant{len(scope)}"] = value
        return name

    names = [f"x{i}" for i in range(len(call.passed))]
    operands = (
        prepare(spec.dtype).format(name, on_host=named(call.op.options.on_host(spec.dtype)))
        for name, spec in zip(names, call.operands, strict=False)
    )

    def expression(argument: Argument) -> str:
        if argument.source in ("ctx", "out"):
            return argument.source
        if argument.source != "operands":
            is_constant = argument.source == "constant"
            return named(argument.value if is_constant else input_shapes(call, batch))
        leaves = ", ".join(itertools.islice(operands, len(argument.slots)))
        is_bare = argument.value == _LEAF
        return leaves if is_bare else f"{named(argument.value.unflatten)}([{leaves}])"

    arguments = []
    for argument in call.arguments:
        # Numba binds keywords by their order, so it is given none.
        if argument.keyword is None or call.rule.is_numba:
            arguments.append(expression(argument))
        elif any(argument.keyword == p.name for p in call.rule.parameters):
            arguments.append(f"{argument.keyword}={expression(argument)}")
        else:  # It goes to `**keywords`, so it may be any string.
            arguments.append(f"**{{{argument.keyword!r}: {expression(argument)}}}")
    names += [name for name in ("ctx", "out") if name in call.rule.provided]
    source = f"lambda {', '.join([*names, '*_'])}: fn({', '.join(arguments)})"
    return eval(compile(source, f"<{call.where}>", "eval"), scope)


def returned_tree(call: Call) -> PyTreeDef:
    """The structure of what user code returns, or is given as `out`. One gradient is bare."""
    if call.rule.kind != "backward":
        return call.layout.out_tree
    trees = call.layout.in_tree.children()
    return trees[0] if len(trees) == 1 else call.layout.in_tree


def reader(call: Call) -> Reader:
    """A function from what user code returned to one value, or `None`, for each of its arrays."""
    tree, count = returned_tree(call), len(call.layout.in_tree.children())
    as_declared, fewest = _tree_reader(tree), call.layout.given
    as_inputs = _tree_reader(call.layout.in_tree)

    def as_gradients(result: Any) -> Sequence[Any]:
        """One gradient may come in a tuple, and those of omitted inputs may be left out."""
        gradients = result if type(result) in (tuple, list) else (result,)
        if not fewest <= len(gradients) <= count:
            raise ValueError
        return as_inputs((*gradients, *[None] * (count - len(gradients))))

    def read(result: Any) -> Sequence[Any]:
        attempts = [as_declared]
        if call.rule.kind == "backward":
            attempts.insert(0 if count == 1 and type(result) is tuple else 1, as_gradients)
        for attempt in attempts:
            try:
                return attempt(result)
            except ValueError:
                pass
        raise ValueError(_wrong_structure(call, result))

    return read


def _read_leaf(value: Any) -> Sequence[Any]:
    if type(value) is tuple:
        raise ValueError
    return (value,)


def _tree_reader(tree: PyTreeDef) -> Reader:
    """Like `flatten_up_to`, but a list will do for a tuple, and `None` for a whole subtree."""
    node = tree.node_data()
    if node is None:
        return _read_leaf
    parts, nothing = list(map(_tree_reader, tree.children())), (None,) * tree.num_leaves
    is_sequence = issubclass(node[0], tuple | list)

    def read(value: Any) -> Sequence[Any]:
        if value is None or not nothing:
            return nothing
        if not (is_sequence and isinstance(value, tuple | list)):
            root = value
            value, level = jax.tree.flatten(root, is_leaf=lambda x: x is not root)
            if level.node_data() != node:  # type: ignore[attr-defined]
                raise ValueError
        return [leaf for part, item in zip(parts, value, strict=True) for leaf in part(item)]

    return read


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
