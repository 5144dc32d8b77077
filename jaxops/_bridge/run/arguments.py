"""Calling user code with the arguments that a plan describes.

The call is written out as source. A closure that loops over the arguments makes a small op half as
slow again, as the `bridge` benchmarks show.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxops._bridge.plan import Argument, Plan, Shape, with_static_leaves

_LEAF = jax.tree.structure(0)


def passed(plan: Plan) -> list[int]:
    """The operands that user code takes, in the order of its parameters."""
    places = {x.slot: i for i, x in enumerate(plan.operands)}
    return [places[slot] for argument in plan.arguments for slot in argument.slots]


def input_shapes(plan: Plan, batch: Shape) -> Any:
    return plan.layout.in_tree.unflatten((*batch, *spec.shape) for spec in plan.layout.inputs)


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """A function that gives a sequence of the items at `positions`."""
    start = positions[0] if positions else 0
    if list(positions) == list(range(start, start + len(positions))):
        return operator.itemgetter(slice(start, start + len(positions)))
    return operator.itemgetter(*positions)


class Writer:
    """Writes a function of `statics`, `ctx` and the operands `x0`, `x1`... that calls user code."""

    def __init__(self, plan: Plan, batch: Shape) -> None:
        self._plan, self._batch = plan, batch
        self._scope: dict[str, Any] = {}

    def name(self, value: Any) -> str:
        """A name by which the function can refer to `value`."""
        self._scope[name := f"constant{len(self._scope)}"] = value
        return name

    def call(self, fn: Callable[..., Any], arrays: Sequence[str]) -> str:
        """The expression that calls `fn`. `arrays` has one for each operand that is `passed`."""
        rule, remaining, arguments = self._plan.rule, list(arrays), []
        for argument in self._plan.arguments:
            count = len(argument.slots)
            value, remaining = self._value(argument, remaining[:count]), remaining[count:]
            # Numba binds keywords by their order, so it is given none.
            if argument.keyword is None or rule.is_numba:
                arguments.append(value)
            elif any(argument.keyword == parameter.name for parameter in rule.parameters):
                arguments.append(f"{argument.keyword}={value}")
            else:  # It goes to `**keywords`, so it may be any string.
                arguments.append(f"**{{{argument.keyword!r}: {value}}}")
        return f"{self.name(fn)}({', '.join(arguments)})"

    def _value(self, argument: Argument, arrays: Sequence[str]) -> str:
        match argument.source:
            case "operands" if argument.value == _LEAF:
                return arrays[0]
            case "operands" | "mixed":
                tree = f"{self.name(argument.value.unflatten)}([{', '.join(arrays)}])"
                if argument.source == "operands":
                    return tree
                return f"{self.name(with_static_leaves)}({tree}, statics.values)"
            case "static":
                return f"statics.values[{argument.value!r}]"
            case "constant":
                return self.name(argument.value)
            case "input_shapes":
                return self.name(input_shapes(self._plan, self._batch))
        return argument.source

    def function(self, further: Sequence[str], *lines: str) -> Callable[..., Any]:
        """The function with this body, and with `further` parameters after the operands."""
        operands = (f"x{i}" for i in range(len(self._plan.operands)))
        head = f"def call({', '.join(['statics', 'ctx', *operands, *further])}):"
        exec(compile("\n    ".join([head, *lines]), f"<{self._plan.where}>", "exec"), self._scope)
        return self._scope.pop("call")  # Or it would be in a cycle with its own globals.
