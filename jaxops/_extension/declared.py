"""What an op declares about itself, as functions that a checker can call."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._bridge.declare.op import CustomOp
from jaxops._bridge.plan import Slot
from jaxops._bridge.trace.derivatives.base import Site
from jaxops._bridge.trace.derivatives.implicit import Implicit
from jaxops._bridge.trace.derivatives.linear import Linear
from jaxops._bridge.trace.primitive import host_call_p
from jaxops._core.linear import Arrays, replaced

Function = Callable[[Arrays], Arrays]


def _at(op: CustomOp, way: Any, args: Sequence[Any], params: Mapping[str, Any]) -> Any:
    """The way of differentiating, the call's operands and statics, and forward as a function."""
    plan, operands, statics = op._calls.operands(tuple(args), params)
    site = Site(op._definition, plan, list(map(jax.typeof, operands)), ())

    def forward(operands: Arrays) -> Arrays:
        return host_call_p(*operands, op=site.op, plan=plan, statics=statics)

    return way(site, site.op.derivatives[way]), list(map(jnp.asarray, operands)), statics, forward


def implicit_residual(
    op: CustomOp, args: Sequence[Any], params: Mapping[str, Any]
) -> tuple[Function, Arrays] | None:
    """The residual as a function of the solution, and forward's solution, if there is a rule."""
    if Implicit not in op._definition.derivatives:
        return None
    way, operands, statics, forward = _at(op, Implicit, args, params)
    outputs, smooth = forward(operands), way.site.layout.smooth

    def residual(solution: Arrays) -> Arrays:
        arrays = {"input": operands, "output": replaced(outputs, smooth, solution)}
        values = {Slot(role, i): x for role, xs in arrays.items() for i, x in enumerate(xs)}
        return way.mapped(lambda values: way.residual(values, statics), values)

    return residual, [outputs[i] for i in smooth]


def linear_leaves(
    op: CustomOp, args: Sequence[Any], params: Mapping[str, Any]
) -> tuple[Function, Arrays] | None:
    """The op as a function of the arrays that `linear` names, and those arrays, if it names any."""
    if Linear not in op._definition.derivatives:
        return None
    way, operands, _, forward = _at(op, Linear, args, params)
    places = sorted(slot.position for slot in way.constants if slot.role == "input")

    def function(arrays: Arrays) -> Arrays:
        outputs = forward(replaced(operands, places, arrays))
        return [outputs[i] for i in way.site.layout.smooth]

    return function, [operands[i] for i in places]
