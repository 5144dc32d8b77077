"""Making the plan for a rule: which operands it needs, and how its parameters get them."""

import dataclasses
import difflib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from inspect import Parameter
from typing import TYPE_CHECKING, Any

import numpy as np
from jax.tree_util import PyTreeDef, treedef_tuple

from jaxops._bridge.plan import (
    FAILED,
    HANDLE,
    TAG,
    Argument,
    Layout,
    Operand,
    Plan,
    Result,
    Returns,
    Rule,
    Slot,
    Spec,
    leaves_of_children,
)
from jaxops._bridge.run.agreement import sample_spec
from jaxops._bridge.run.store import HANDLE_SPEC

if TYPE_CHECKING:
    from jaxops._bridge.declare.definition import Definition

BOOKKEEPING = {
    HANDLE: HANDLE_SPEC,
    # JAX would write a scalar into the program, where nothing could replace it.
    TAG: Spec((1,), np.dtype(np.uint32), "the tag"),
    FAILED: Spec((), np.dtype(bool), "the flag of failure"),
}
"""The arrays that forward leaves for its rules, and that user code never sees."""


def plan_forward(
    op: "Definition", layout: Layout, looped: tuple[bool, ...], wanted: tuple[int, ...] = ()
) -> Plan:
    advice = "Return that shape, or declare the right one with `signature` or `infer`."
    returns = Returns(layout.out_tree, False, layout.outputs, advice=advice)
    rule = op.interface.forward
    return Plan(
        op.name,
        rule,
        layout,
        op.options.convention,
        _Binder(op, rule, layout, wanted, {}).arguments(rule.parameters),
        tuple(input_operands(layout)),
        returns,
        results(returns, range(len(layout.outputs)), looped),
        looped,
        wanted,
    )


def plan_rule(
    op: "Definition",
    rule: Rule,
    forward: Plan,
    returns: Returns,
    needed: tuple[Result, ...],
    seeds: tuple[PyTreeDef, Sequence[Operand]] | None = None,
    constants: Mapping[str, Any] | None = None,
) -> Plan:
    """The plan for a derivative rule of `forward`. `seeds` is its first argument, if it has one."""
    layout, parameters = forward.layout, list(rule.parameters)
    first = int(rule.is_method and op.interface.forward.is_method)
    if seeds:
        del parameters[first]
    arguments = _Binder(op, rule, layout, forward.wanted, constants or {}).arguments(parameters)
    known = {x.slot: x for x in (*input_operands(layout), *output_operands(layout))}
    if seeds:
        seed = Argument(None, "operands", seeds[0], tuple(x.slot for x in seeds[1]))
        arguments = (*arguments[:first], seed, *arguments[first:])
        known |= {x.slot: x for x in seeds[1]}
    slots = [slot for argument in arguments for slot in argument.slots]
    if "ctx" in rule.provided:  # To run forward again, and to see that it agrees.
        slots += [x.slot for x in input_operands(layout)]
        for i in layout.smooth:
            if Slot("output", i) not in slots:
                slots.append(slot := Slot("sample", i))
                known[slot] = Operand(slot, sample_spec(layout.outputs[i]))
    return dataclasses.replace(
        forward,
        rule=rule,
        arguments=arguments,
        operands=tuple(known[slot] for slot in dict.fromkeys(slots)),
        returns=returns,
        results=needed,
        inner=forward if "ctx" in rule.provided else None,
        compute=None,
        settings=tuple((constants or {}).values()),
    )


def input_operands(layout: Layout) -> list[Operand]:
    return [Operand(Slot("input", i), spec) for i, spec in enumerate(layout.inputs)]


def output_operands(layout: Layout) -> list[Operand]:
    return [Operand(Slot("output", i), spec) for i, spec in enumerate(layout.outputs)]


def seed_operands(specs: Sequence[Spec], fills_batch: bool) -> list[Operand]:
    return [Operand(Slot("seed", i), spec, True, fills_batch) for i, spec in enumerate(specs)]


def results(returns: Returns, needed: Iterable[int], looped: Sequence[bool]) -> tuple[Result, ...]:
    """Some of the returned arrays, as results with the whole batch."""
    return tuple(
        Result(Slot("returned", i), returns.specs[i], (False,) * len(looped)) for i in needed
    )


def taking(plan: Plan, slots: Iterable[Slot], tag: int) -> Plan:
    """`plan` with some of `BOOKKEEPING` as further operands."""
    added = [Operand(slot, BOOKKEEPING[slot]) for slot in slots]
    return dataclasses.replace(plan, operands=(*plan.operands, *added), tag=tag)


def giving(plan: Plan, slots: Iterable[Slot]) -> Plan:
    """`plan` with some of `BOOKKEEPING` as further results, unless it has them."""
    summed = (False,) * len(plan.looped)
    added = [Result(s, BOOKKEEPING[s], summed) for s in slots if plan.result_index(s) is None]
    return dataclasses.replace(plan, results=(*plan.results, *added))


def with_wanted(op: "Definition", forward: Plan, wanted: tuple[int, ...]) -> Plan:
    """`forward`, with another answer to `needs_grad`."""
    arguments = _Binder(op, forward.rule, forward.layout, wanted, {}).arguments(
        forward.rule.parameters
    )
    return dataclasses.replace(forward, arguments=arguments, wanted=wanted)


def unknown_name(kind: str, name: str, known: list[str], close: list[str]) -> str:
    guess = f" Did you mean `{close[0]}`?" if close else ""
    return (
        f"the {kind} rule names `{name}`, which the op does not have.{guess} "
        f"For a parameter that is picked by name, choose from: {', '.join(known)}."
    )


class _Binder:
    """Says what each parameter of a rule gets, by its name."""

    def __init__(
        self,
        op: "Definition",
        rule: Rule,
        layout: Layout,
        wanted: tuple[int, ...],
        constants: Mapping[str, Any],
    ) -> None:
        self._name, self._interface, self._rule, self._layout = op.name, op.interface, rule, layout
        self._wanted, self._constants = set(wanted), constants
        self._trees, self._leaves = (
            layout.with_statics.children(),
            leaves_of_children(layout.in_tree),
        )

    def arguments(self, parameters: Sequence[Parameter]) -> tuple[Argument, ...]:
        named = {p.name for p in parameters if p.kind is not Parameter.VAR_POSITIONAL}
        return tuple(a for parameter in parameters for a in self._bind(parameter, named))

    def _bind(self, parameter: Parameter, named: set[str]) -> Iterator[Argument]:
        interface, statics, name = self._interface, self._layout.static_names, parameter.name
        keyword = name if parameter.kind is Parameter.KEYWORD_ONLY else None
        if parameter.kind is Parameter.VAR_POSITIONAL:
            for other in interface.input_names:
                if other not in named:
                    positions = interface.positions(other, len(self._trees))
                    yield from (self._input(None, position) for position in positions)
        elif parameter.kind is Parameter.VAR_KEYWORD:
            yield from (Argument(word, "static", word) for word in statics if word not in named)
        elif name in self._rule.provided:
            yield self._provided(keyword, name)
        elif name == interface.rest:
            start = len(interface.inputs)
            slots = tuple(slot for i in range(start, len(self._trees)) for slot in self._slots(i))
            yield self._tree(keyword, treedef_tuple(self._trees[start:]), slots)
        elif name in interface.input_names:
            yield self._input(keyword, interface.input_names.index(name))
        elif name in statics:
            yield Argument(keyword, "static", name)
        elif parameter.default is not Parameter.empty:
            yield Argument(keyword, "constant", parameter.default)
        else:
            known = [*interface.input_names, *statics, "output", "needs_grad", "input_shapes"]
            close = difflib.get_close_matches(name, known)
            message = unknown_name(self._rule.kind, name, known, close)
            raise TypeError(f"custom op '{self._name}': {message}")

    def _slots(self, position: int) -> tuple[Slot, ...]:
        return tuple(Slot("input", leaf) for leaf in self._leaves[position])

    def _input(self, keyword: str | None, position: int) -> Argument:
        if position in self._layout.omitted:
            return Argument(keyword, "constant", self._interface.inputs[position].default)
        if position in self._layout.static_positions:
            return Argument(keyword, "static", self._trees[position].unflatten(()).key)
        return self._tree(keyword, self._trees[position], self._slots(position))

    def _tree(self, keyword: str | None, tree: PyTreeDef, slots: tuple[Slot, ...]) -> Argument:
        is_plain = self._layout.with_statics == self._layout.in_tree or not tree.children()
        return Argument(keyword, "operands" if is_plain else "mixed", tree, slots)

    def _provided(self, keyword: str | None, name: Any) -> Argument:
        layout = self._layout
        if name == "output":
            slots = tuple(x.slot for x in output_operands(layout))
            return Argument(keyword, "operands", layout.out_tree, slots)
        if name == "needs_grad":
            flags = (i in self._wanted for i in range(len(layout.inputs)))
            return Argument(keyword, "constant", layout.in_tree.unflatten(flags))
        if name in self._constants:
            return Argument(keyword, "constant", self._constants[name])
        return Argument(keyword, name)
