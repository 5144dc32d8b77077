"""A rule as a function of forward's inputs alone: forward runs first, for its output and `ctx`."""

from typing import Any

from jaxops._bridge.plan import Plan, Shape
from jaxops._bridge.run.agreement import sample
from jaxops._bridge.run.context import Context
from jaxops._bridge.run.user_code import Step, as_array, evaluator, user_code
from jaxops._bridge.statics import Statics


def rule_after_forward(plan: Plan, batch: Shape) -> Step:
    """`plan.inner` is the rule's plan, and its own `inner` is forward's."""
    rule = plan.inner
    assert rule is not None and rule.inner is not None
    forward, step = evaluator(rule.inner, batch), user_code(rule, batch)
    needs_forward = "output" in rule.rule.provided or "ctx" in rule.inner.rule.provided
    first_result = len(plan.operands)

    def both(statics: Statics, ctx: Any, *buffers: Any) -> None:
        ctx, arrays = ctx or Context(), list(map(as_array, buffers))
        inputs = arrays[: len(plan.layout.inputs)]
        outputs = forward(statics, ctx, inputs) if needs_forward else []
        samples = [sample(y, len(batch)) for y in outputs]
        known = {"input": inputs, "output": outputs, "sample": samples}
        operands = [known[x.slot.role][x.slot.position] for x in rule.operands]
        step(statics, ctx, *operands, *arrays[first_result : first_result + len(rule.results)])

    return both
