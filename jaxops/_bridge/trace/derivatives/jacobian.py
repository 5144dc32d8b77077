"""`def_jacobian`: one rule for both modes. The products are XLA's.

The Jacobian is itself an op, of forward's inputs, whose rules give the next order.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.tree_util import treedef_tuple

from jaxops._bridge.plan import Layout, Plan, Returns, Rule, Slot, Spec
from jaxops._bridge.run.chain import rule_after_forward
from jaxops._bridge.statics import Statics
from jaxops._bridge.trace import planning
from jaxops._bridge.trace.derivatives.base import Values, read_by
from jaxops._bridge.trace.derivatives.in_jax import InJax
from jaxops._bridge.trace.primitive import host_call_p
from jaxops._core.linear import Arrays, replaced

if TYPE_CHECKING:
    from jaxops._bridge.declare.definition import Definition


class JacobianRule(NamedTuple):
    rule: Rule
    op: "Definition"
    """The op that computes the Jacobian from forward's inputs."""


def _blocks(layout: Layout) -> tuple[Spec, ...]:
    """A block for each output and then each input."""
    with jax.numpy_dtype_promotion("standard"):
        return tuple(
            Spec(
                (*y.shape, *x.shape), jnp.promote_types(y.dtype, x.dtype), f"{y.label} in {x.label}"
            )
            for y in layout.outputs
            for x in layout.inputs
        )


def _needed(layout: Layout, wanted: Sequence[int]) -> list[int]:
    return [y * len(layout.inputs) + x for y in layout.smooth for x in wanted]


def plan_jacobian(op: "Definition", rule: Rule, forward: Plan) -> Plan:
    layout = forward.layout
    advice = "Return a block of the result's shape followed by the input's, as jax.jacobian does."
    returns = Returns(layout.out_tree, True, _blocks(layout), "the Jacobian of ", advice)
    results = planning.results(returns, _needed(layout, forward.wanted), forward.looped)
    return planning.plan_rule(op, rule, forward, returns, results)


def jacobian_layout(layout: Layout, wanted: tuple[int, ...]) -> Layout:
    """The layout of the Jacobian as an op. A block that is not needed is `None`."""
    blocks, needed = _blocks(layout), _needed(layout, wanted)
    trees = layout.in_tree.children()[: layout.given]
    inputs = trees[0] if len(trees) == 1 else treedef_tuple(trees)
    rows = [
        inputs.unflatten(0 if x in wanted else None for x in range(len(layout.inputs)))
        if y in layout.smooth
        else None
        for y in range(len(layout.outputs))
    ]
    return dataclasses.replace(
        layout,
        out_tree=jax.tree.structure(layout.out_tree.unflatten(rows)),
        outputs=tuple(
            blocks[i]._replace(label=f"the Jacobian of {blocks[i].label}") for i in needed
        ),
        shaped_as=None,
        jacobian_of=(layout, wanted),
    )


def as_jacobian_of(op: "Definition", rule: Rule, plan: Plan) -> Plan:
    """The forward `plan` of a Jacobian as an op: it runs `op`'s forward, and then `rule`."""
    assert plan.layout.jacobian_of is not None
    layout, wanted = plan.layout.jacobian_of
    forward = op.plan_forward(layout, plan.looped, wanted)
    inner = dataclasses.replace(plan_jacobian(op, rule, forward), inner=forward)
    return dataclasses.replace(plan, inner=inner, compute=rule_after_forward)


class Jacobian(InJax):
    push_rank = pull_rank = 2
    may_call_ops = False

    @property
    def is_smooth(self) -> bool:  # type: ignore[override]
        return bool(self.given.op.derivatives)

    @property
    def rules(self) -> list[Rule]:
        return [self.given.rule]

    @functools.cached_property
    def _plan(self) -> Plan:
        return plan_jacobian(self.site.op, self.given.rule, self.site.forward)

    @property
    def needs(self) -> Sequence[Slot]:
        return [*(x.slot for x in self.site.forward.operands), *read_by(self._plan)]

    def prepare(self, values: Values, statics: Statics) -> Values:
        site, next_op = self.site, self.given.op

        @jax.custom_jvp
        def blocks(values: Values) -> list[jax.Array]:
            return list(site.call(self._plan, values, statics))

        def next_order(primals: Any, tangents: Any) -> tuple[Any, Any]:
            """The inputs account for all of the change: the outputs are functions of them."""
            slots = [x.slot for x in site.forward.operands]
            inputs, directions = ([tree[0][slot] for slot in slots] for tree in (primals, tangents))
            moved = [i for i, t in enumerate(directions) if not isinstance(t, SymbolicZero)]
            layout = jacobian_layout(site.layout, site.wanted)
            plan = next_op.plan_forward(layout, site.forward.looped)

            def jacobian(*xs: jax.Array) -> list[jax.Array]:
                operands = replaced(inputs, moved, xs)
                return list(host_call_p(*operands, op=next_op, plan=plan, statics=statics))

            at, along = ([arrays[i] for i in moved] for arrays in (inputs, directions))
            return blocks(*primals), jax.jvp(jacobian, at, along)[1]

        blocks.defjvp(next_order, symbolic_zeros=True)
        return {Slot("block", i): block for i, block in enumerate(blocks(site.essential(values)))}

    def push_one(self, values: Values, statics: Statics, tangents: Arrays) -> Arrays:
        layout, results = self.site.layout, []
        for row, output in enumerate(layout.smooth):
            dtype, terms = layout.outputs[output].dtype, []
            for column, tangent in enumerate(tangents):
                block = values[Slot("block", row * len(tangents) + column)]
                term = jnp.tensordot(
                    block,
                    tangent.astype(block.dtype),
                    tangent.ndim,
                    precision=lax.Precision.HIGHEST,
                )
                terms.append((term if dtype.kind == "c" else term.real).astype(dtype))
            results.append(functools.reduce(jnp.add, terms))
        return results
