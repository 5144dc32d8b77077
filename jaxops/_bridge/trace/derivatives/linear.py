"""`linear=`: in those inputs, forward is its own tangent map."""

import dataclasses
from collections.abc import Sequence

from jaxops._bridge.plan import Slot, leaves_of_children
from jaxops._bridge.statics import Statics
from jaxops._bridge.trace import planning
from jaxops._bridge.trace.derivatives.base import Derivative, Site, Values
from jaxops._core.linear import Arrays


class Linear(Derivative):
    is_smooth = True

    def __init__(self, site: Site, given: Sequence[str]) -> None:
        super().__init__(site, given)
        layout, interface = site.layout, site.op.interface
        leaves = leaves_of_children(layout.in_tree)
        positions = [p for name in given for p in interface.positions(name, len(leaves))]
        self._linear = {i for p in positions for i in leaves[p] if layout.inputs[i].differentiable}
        if not self._linear.issuperset(site.wanted):
            return
        self.push_rank = 0
        outputs = [
            Slot(role, i) for role in ("output", "sample") for i in range(len(layout.outputs))
        ]
        self.constants = frozenset([*outputs, *(Slot("input", i) for i in self._linear)])
        plan = planning.with_wanted(site.op, site.forward, ())
        operands = tuple(x._replace(is_vector=x.slot in self.constants) for x in plan.operands)
        self._plan = dataclasses.replace(plan, operands=operands)

    @property
    def needs(self) -> Sequence[Slot]:
        return [x.slot for x in self._plan.operands if not x.is_vector]

    def push(self, values: Values, statics: Statics, tangents: Arrays) -> Arrays:
        seeds = self.site.with_tangents({}, tangents)
        inputs = {Slot("input", i): seeds[Slot("seed", i)] for i in self._linear}
        outputs = self.site.call(self._plan, {**values, **inputs}, statics)
        return [outputs[i] for i in self.site.layout.smooth]
