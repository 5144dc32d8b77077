"""`def_backward` and `def_tangent`: rules that run on the host, each for one mode."""

import functools

import jax

from jaxops._bridge.plan import Plan, Result, Returns, Rule, Slot
from jaxops._bridge.statics import Statics
from jaxops._bridge.trace import planning
from jaxops._bridge.trace.derivatives.base import Derivative, Site, Values
from jaxops._core.linear import Arrays


def plan_backward(site: Site, rule: Rule) -> Plan:
    layout, advice = site.layout, "Return that shape; nothing is broadcast or summed."
    returns = Returns(jax.tree.structure(0), True, layout.inputs, "the gradient of ", advice)
    results = tuple(
        Result(Slot("returned", i), layout.inputs[i], summed)
        for i, summed in zip(site.wanted, site.summed, strict=True)
    )
    # The cotangent fills the batch so that `return grad` is a whole gradient.
    seeds = layout.out_tree, planning.seed_operands(layout.outputs, fills_batch=True)
    return planning.plan_rule(site.op, rule, site.forward, returns, results, seeds)


class Backward(Derivative):
    pull_rank = 1

    @functools.cached_property
    def _plan(self) -> Plan:
        return plan_backward(self.site, self.given)

    def pull(self, values: Values, statics: Statics, cotangents: Arrays) -> Arrays:
        return self.site.call(self._plan, self.site.with_cotangents(values, cotangents), statics)


class Tangent(Derivative):
    push_rank = 1

    @functools.cached_property
    def _plan(self) -> Plan:
        site, layout = self.site, self.site.layout
        advice = "Return that shape. The first parameter is a tuple, even for one input."
        returns = Returns(layout.out_tree, False, layout.outputs, "the tangent of ", advice)
        results = planning.results(returns, layout.smooth, site.forward.looped)
        seeds = layout.in_tree, planning.seed_operands(layout.inputs, fills_batch=False)
        return planning.plan_rule(site.op, self.given, site.forward, returns, results, seeds)

    def push(self, values: Values, statics: Statics, tangents: Arrays) -> Arrays:
        return self.site.call(self._plan, self.site.with_tangents(values, tangents), statics)
