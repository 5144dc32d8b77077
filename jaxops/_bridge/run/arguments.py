"""Calling user code with the arguments that a plan describes."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

from jaxops._bridge.plan import Argument, Plan, Shape, with_static_leaves
from jaxops._bridge.statics import Statics

_LEAF = jax.tree.structure(0)

Prepare = Callable[[Sequence[Any]], Iterable[Any]]
"""Turns the operands that user code takes into the arrays that it gets."""
Getter = Callable[[Statics, Any, list[Any], Any], Any]
"""Finds an argument, from the statics, `ctx`, the prepared operands and `out`."""


def passed(plan: Plan) -> list[int]:
    """The operands that user code takes, in the order of its parameters."""
    places = {x.slot: i for i, x in enumerate(plan.operands)}
    return [places[slot] for argument in plan.arguments for slot in argument.slots]


def input_shapes(plan: Plan, batch: Shape) -> Any:
    return plan.layout.in_tree.unflatten((*batch, *spec.shape) for spec in plan.layout.inputs)


def invoker(plan: Plan, batch: Shape, prepare: Prepare) -> Callable[..., Any]:
    """User code that sees the axes `batch`, as a function of `(statics, ctx, operands, out)`."""
    fn, pick = plan.rule.fn, picker(passed(plan))
    frees = plan.rule.is_numba and not plan.convention.zero_copy
    if not frees and all(_is_bare(a) and a.keyword is None for a in plan.arguments):
        return lambda statics, ctx, operands, out=None: fn(*prepare(pick(operands)))

    by_position, by_keyword, start = [], [], 0
    for argument in plan.arguments:
        getter = _getter(plan, batch, argument, start)
        start += len(argument.slots)
        # Numba binds keywords by their order, so it is given none.
        if argument.keyword is None or plan.rule.is_numba:
            by_position.append(getter)
        else:
            by_keyword.append((argument.keyword, getter))

    def invoke(statics: Statics, ctx: Any, operands: Sequence[Any], out: Any = None) -> Any:
        arrays, args, keywords = [*prepare(pick(operands))], [], {}
        for get in by_position:
            args.append(get(statics, ctx, arrays, out))
        for keyword, get in by_keyword:
            keywords[keyword] = get(statics, ctx, arrays, out)
        try:
            return fn(*args, **keywords)
        except Exception:
            # Numba code that raises never lets go of its arguments, so they are emptied.
            for array in arrays if frees else ():
                array.resize(0, refcheck=False)
            raise

    return invoke


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """A function that gives a sequence of the items at `positions`."""
    start = positions[0] if positions else 0
    if list(positions) == list(range(start, start + len(positions))):
        return operator.itemgetter(slice(start, start + len(positions)))
    return operator.itemgetter(*positions)


def _is_bare(argument: Argument) -> bool:
    return argument.source == "operands" and argument.value == _LEAF


def _getter(plan: Plan, batch: Shape, argument: Argument, start: int) -> Getter:
    value, end = argument.value, start + len(argument.slots)
    match argument.source:
        case "operands" if _is_bare(argument):
            return lambda statics, ctx, arrays, out: arrays[start]
        case "operands":
            return lambda statics, ctx, arrays, out: value.unflatten(arrays[start:end])
        case "mixed":
            return lambda statics, ctx, arrays, out: with_static_leaves(
                value.unflatten(arrays[start:end]), statics.values
            )
        case "static":
            return lambda statics, ctx, arrays, out: statics.values[value]
        case "ctx":
            return lambda statics, ctx, arrays, out: ctx
        case "out":
            return lambda statics, ctx, arrays, out: out
        case "input_shapes":
            value = input_shapes(plan, batch)
    return lambda statics, ctx, arrays, out: value
