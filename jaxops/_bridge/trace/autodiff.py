"""Differentiating a call: choosing among the op's ways, and handing JAX their linear map."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import jax
from jax import lax
from jax.core import ShapedArray
from jax.interpreters import ad

from jaxops._bridge.plan import FAILED, HANDLE, TAG, Plan, Slot
from jaxops._bridge.run import agreement
from jaxops._bridge.statics import Statics
from jaxops._bridge.trace import planning
from jaxops._bridge.trace.derivatives.base import Derivative, Site, Values
from jaxops._bridge.trace.primitive import host_call_p
from jaxops._core.jax_internals import is_eager
from jaxops._core.linear import Arrays, linear_map, replaced, tangent_types

if TYPE_CHECKING:
    from jaxops._bridge.declare.definition import Definition


class MissingRuleError(TypeError):
    """A derivative was asked for that the op's rules cannot give."""


class _Choice:
    """Which of an op's ways give each mode at one site, and what forward must leave for them."""

    def __init__(
        self, op: "Definition", plan: Plan, avals: Sequence[ShapedArray], wanted: tuple[int, ...]
    ) -> None:
        self.site = site = Site(op, plan, avals, wanted)
        ways = [way(site, given) for way, given in op.derivatives.items()]
        self.pushes = _best([(way.push_rank, way) for way in ways])
        self.pulls = _best([(way.pull_rank, way) for way in ways])
        self.ways = list(dict.fromkeys(self.pushes + self.pulls))
        self.constants = frozenset().union(*(way.constants for way in self.ways))
        self.needs = list(dict.fromkeys(slot for way in self.ways for slot in way.needs))
        self.saving = plan
        """The forward call, with what the rules need among its results."""
        self.bookkeeping = []
        if any("ctx" in rule.provided for way in self.ways for rule in way.rules):
            self.bookkeeping.append(HANDLE)
            # An inner derivative that has asked for the state already will use it too.
            all_wanted = tuple(sorted({*plan.wanted, *wanted}))
            self.saving = dataclasses.replace(
                planning.with_wanted(op, plan, all_wanted),
                keeps_state=plan.result_index(HANDLE) is not None,
            )
        if plan.convention.nan_on:
            self.bookkeeping.append(FAILED)
        self.saving = planning.giving(self.saving, self.bookkeeping)

    def needed(self, inputs: Arrays, outputs: Arrays) -> dict[Slot, Any]:
        values = {}
        for slot in self.needs:
            value = (inputs if slot.role == "input" else outputs)[slot.position]
            if slot.role == "sample":
                value = agreement.sample(value, len(self.site.forward.looped))
            values[slot] = lax.stop_gradient(value) if slot in self.constants else value
        return values


def _best(ranked: Sequence[tuple[int | None, Derivative]]) -> list[Derivative]:
    """The way for a mode and, if it has no next order, the first way that has."""
    ranks = {way: rank for rank, way in ranked if rank is not None}
    ways = sorted(ranks, key=ranks.__getitem__)
    return list(dict.fromkeys(ways[:1] + [way for way in ways if way.is_smooth][:1]))


class _Linearization:
    """A derivative at one point, as functions of `residuals` and of the vectors."""

    def __init__(self, choice: _Choice, values: Values, statics: Statics) -> None:
        self._choice, self._statics = choice, statics
        prepared = choice.ways[0].prepare(values, statics) if len(choice.ways) == 1 else None
        self._is_prepared = prepared is not None
        saved = dict(values if prepared is None else prepared)
        if FAILED in values:
            saved[FAILED] = values[FAILED]
        self._slots, self.residuals = list(saved), list(saved.values())

    def push(self, residuals: Arrays, tangents: Arrays) -> Arrays:
        if not self._choice.pushes:
            raise _missing(self._choice.site.op, "forward mode (jvp, jacfwd)", "def_tangent")
        return self._product("push", self._choice.pushes, residuals, tangents)

    def pull(self, residuals: Arrays, cotangents: Arrays) -> Arrays:
        choice = self._choice
        if not choice.pulls:
            raise _missing(choice.site.op, "reverse mode (grad, vjp)", "def_backward")
        product = functools.partial(self._product, "pull", choice.pulls)
        if is_eager():
            return product(residuals, cotangents)
        # As a linear map, a backward pass can itself be differentiated and transposed.
        return linear_map(product, self.push, residuals, cotangents, choice.site.input_types)

    def _product(
        self, mode: str, ways: Sequence[Derivative], residuals: Arrays, vectors: Arrays
    ) -> Arrays:
        def apply(way: Derivative, residuals: Arrays, vectors: Arrays) -> Arrays:
            values: Values = dict(zip(self._slots, residuals, strict=True))
            if not self._is_prepared:
                values = way.prepare(values, self._statics) or values
            return list(getattr(way, mode)(values, self._statics, vectors))

        first, *smooth = (functools.partial(apply, way) for way in ways)
        product = _with_derivative_of(first, *smooth) if smooth else first
        return product(list(residuals), list(vectors))


def _with_derivative_of(fn: Callable[..., Any], twin: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, differentiated as `twin`, which computes the same thing."""
    wrapped = jax.custom_jvp(lambda *args: fn(*args))
    wrapped.defjvp(lambda primals, tangents: jax.jvp(twin, primals, tangents))
    return wrapped


def _missing(op: "Definition", what: str, rule: str) -> MissingRuleError:
    name = op.name
    others = {
        "def_backward": "or use stop_gradient on its inputs",
        "def_tangent": "write backward in JAX with `def_backward(traced=True)`, or set `linear`",
    }
    remedy = op.remedy or (
        f"Add one with `@{name}.{rule}`, `def_jacobian` or `def_implicit`, call "
        f"`{name}.def_numeric_gradient()`, {others[rule]}."
    )
    return MissingRuleError(f"custom op '{name}' has no rule for {what}. {remedy}")


def _refuse_second_derivative(op: "Definition", plan: Plan, *_: Arrays) -> NoReturn:
    remedy = op.remedy or (
        f"Write backward in JAX, with `@{op.name}.def_backward(traced=True)`; it may call other "
        "custom ops. Or use `def_implicit`, or `def_jacobian` and a rule for the op that it "
        "returns."
    )
    raise MissingRuleError(
        f"custom op '{op.name}' has no second derivative: its {plan.rule.kind} rule runs on the "
        f"host. {remedy}"
    )


def _choose(op: "Definition", plan: Plan, avals: tuple[Any, ...], wanted: list[int]) -> _Choice:
    op.has_been_differentiated = True
    key = (plan, avals, *wanted, jax.sharding.get_abstract_mesh())
    return op.cached(key, _Choice, op, plan, avals, tuple(wanted))


def _jvp(
    operands: Arrays,
    tangents: Sequence[Any],
    *,
    op: "Definition",
    plan: Plan,
    statics: Statics,
    **_: Any,
) -> tuple[Any, Any]:
    bind = functools.partial(host_call_p, *operands, op=op, statics=statics)
    wanted = [
        i
        for i, tangent in enumerate(tangents)
        if not isinstance(tangent, ad.Zero) and plan.operands[i].spec.differentiable
    ]
    if not wanted or not any(y.spec.differentiable for y in plan.results):
        results = bind(plan=plan)
        return results, list(map(_no_tangent, results))
    vectors = [tangents[i] for i in wanted]
    if not plan.is_forward:
        # Refused only when used: stop_gradient may yet discard it.
        refuse = functools.partial(_refuse_second_derivative, op, plan)
        results = bind(plan=plan)
        return results, linear_map(refuse, refuse, (), vectors, tangent_types(results))

    choice = _choose(op, plan, tuple(map(jax.typeof, operands)), wanted)
    statics.freeze()
    results = bind(plan=choice.saving)
    values = choice.needed(operands, results)
    for result, value in zip(choice.saving.results, results, strict=True):
        if result.slot in choice.bookkeeping:
            values[result.slot] = value
    if values:
        values[TAG] = choice.site.new_tag(is_staged=isinstance(results[0], jax.core.Tracer))
    at = _Linearization(choice, values, statics)
    moved = linear_map(at.push, at.pull, at.residuals, vectors, choice.site.output_types)
    results = results[: len(plan.results)]
    smooth = plan.layout.smooth
    zeros = [None if i in smooth else _no_tangent(y) for i, y in enumerate(results)]
    return results, replaced(zeros, smooth, moved)


def _no_tangent(x: jax.Array) -> ad.Zero:
    return ad.Zero(jax.typeof(x).to_tangent_aval())


def _transpose(
    cotangents: Sequence[Any],
    *operands: Any,
    op: "Definition",
    plan: Plan,
    statics: Statics,
    **_: Any,
) -> list[Any]:
    wanted = [i for i, x in enumerate(operands) if ad.is_undefined_primal(x)]
    avals = tuple(x.aval if ad.is_undefined_primal(x) else jax.typeof(x) for x in operands)
    choice = _choose(op, plan, avals, wanted) if plan.is_forward else None
    if choice is None or not choice.constants.issuperset(Slot("input", i) for i in wanted):
        labels = ", ".join(plan.operands[i].spec.label for i in wanted)
        raise TypeError(
            f"custom op '{op.name}' cannot be transposed in {labels}. If it is linear there, "
            "declare that with `linear=(...)`."
        )
    inputs = [
        ad.zeros_like_aval(aval) if Slot("input", i) in choice.constants else operands[i]
        for i, aval in enumerate(choice.site.inputs)
    ]
    values = choice.needed(inputs, list(map(ad.zeros_like_aval, choice.site.outputs)))
    at = _Linearization(choice, values, statics)
    seeds = [ad.instantiate_zeros(cotangents[i]) for i in plan.layout.smooth]
    return replaced([None] * len(operands), wanted, at.pull(at.residuals, seeds))


# JAX reads the signature for each eager gradient, which would cost more than a small op does.
_jvp.__signature__ = inspect.signature(_jvp)  # type: ignore[attr-defined]
ad.primitive_jvps[host_call_p] = _jvp
ad.primitive_transposes[host_call_p] = _transpose
