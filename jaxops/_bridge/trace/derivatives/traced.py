"""`def_backward(traced=True)`: a backward rule written in JAX, which gives every order."""

import functools

from jaxops._bridge.plan import Plan
from jaxops._bridge.run.results import Expected
from jaxops._bridge.statics import Statics
from jaxops._bridge.trace.derivatives.base import Values
from jaxops._bridge.trace.derivatives.host_rules import plan_backward
from jaxops._bridge.trace.derivatives.in_jax import InJax, run_traced
from jaxops._core.linear import Arrays


class Traced(InJax):
    pull_rank, push_rank = 1, 4

    @functools.cached_property
    def _plan(self) -> Plan:
        return plan_backward(self.site, self.given)

    def pull_one(self, values: Values, statics: Statics, cotangents: Arrays) -> Arrays:
        leaves = run_traced(self._plan, {**values, **self.output_seeds(cotangents)}, statics)
        return [
            Expected(self._plan, y.spec).traced(leaves[y.slot.position]) for y in self._plan.results
        ]
