"""Differentiating a call: which rule gives which derivative."""

import dataclasses
import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.interpreters import ad

from jaxops._bridge import sharding
from jaxops._bridge.call import Call, Slot
from jaxops._bridge.captured import is_eager
from jaxops._bridge.invoke import invoker, reader
from jaxops._bridge.parameters import Rule
from jaxops._bridge.primitive import host_call_p, run_now
from jaxops._bridge.results import Expected
from jaxops._core.linear import Arrays, linear_map, replaced, tangent_types, transposed
from jaxops._core.primitive import vary_alike

_TICKET = Slot("ticket", 0)


class MissingRuleError(TypeError):
    """A derivative was asked for that the op's rules cannot give."""


class _Derivative:
    """The linear map from the tangents of the `wanted` inputs of a forward call, and its transpose.

    Both are functions of the arrays in `self.residuals`, and of the vectors.
    """

    def __init__(
        self, forward: Call, avals: Sequence[ShapedArray], wanted: Sequence[int], saves: bool
    ) -> None:
        op, layout = forward.op, forward.layout
        self._forward = Call(op, op.forward, layout, forward.statics, forward.looped)
        self._inputs = list(avals[: len(layout.inputs)])
        self._outputs = sharding.result_types(self._forward, self._inputs)
        self._wanted = tuple(wanted)
        self._linear = _linear_inputs(forward)
        self.is_linear = self._linear.issuperset(wanted)
        self.smooth = [i for i, spec in enumerate(layout.outputs) if spec.differentiable]
        self.output_types = [self._outputs[i].to_tangent_aval() for i in self.smooth]

        self.no_tangents = [ad.Zero(aval.to_tangent_aval()) for aval in self._outputs]
        self.input_types = [self._inputs[i].to_tangent_aval() for i in wanted]

        self._backward = self._call(op.backward) if op.backward else None
        self._is_traced = op.backward is not None and op.backward.traced
        unneeded = self.is_linear or self._is_traced
        self._tangent = None if unneeded or not op.tangent else self._call(op.tangent)
        calls = [call for call in (self._backward, self._tangent) if call]
        slots = [slot for call in calls for slot in call.slots if slot.role != "seed"]
        if self.is_linear:
            fixed = [Slot("input", i) for i in range(len(layout.inputs)) if i not in self._linear]
            slots = slots + fixed
        self.residuals = list(dict.fromkeys(slots))
        self.saving = forward
        """The forward call that leaves those."""
        if saves and any(call.reads_ctx for call in calls):
            self.residuals.append(_TICKET)
            # An inner derivative may have asked for a ticket already.
            all_wanted = tuple(sorted({*forward.wanted, *wanted}))
            self.saving = dataclasses.replace(forward, gives_ticket=True, wanted=all_wanted)
            # Even a pass that reads no ctx takes the ticket, to free what it names.
            self._forward, self._backward, self._tangent = (
                _taking_ticket(call) for call in (self._forward, self._backward, self._tangent)
            )

    def _call(self, rule: Rule) -> Call:
        forward = self._forward
        looped = tuple(loop or rule.numeric for loop in forward.looped)
        summed: tuple[tuple[bool, ...], ...] = ()
        if rule.kind == "backward":
            batch = forward.batch_shape([aval.shape for aval in self._inputs])
            shapes = [self._inputs[i].shape for i in self._wanted]
            summed = tuple(tuple(map(int.__ne__, batch, shape)) for shape in shapes)
        return dataclasses.replace(
            forward, rule=rule, looped=looped, wanted=self._wanted, summed=summed
        )

    def is_constant_in(self, slot: Slot) -> bool:
        """A linear op's derivative does not depend on where it is taken."""
        return self.is_linear and (slot.role == "output" or slot.position in self._linear)

    def zeros(self, slot: Slot) -> jax.Array:
        return ad.zeros_like_aval(
            (self._inputs if slot.role == "input" else self._outputs)[slot.position]
        )

    def _operands(self, call: Call, known: Mapping[Slot, Any], seeds: Arrays) -> list[jax.Array]:
        return [seeds[slot.position] if slot.role == "seed" else known[slot] for slot in call.slots]

    def _cross(self, call: Call, known: Mapping[Slot, Any], seeds: Arrays) -> Arrays:
        cross = run_now if is_eager() else host_call_p
        return cross(*self._operands(call, known, seeds), call=call)

    def push(self, residuals: Arrays, tangents: Arrays) -> Arrays:
        known = dict(zip(self.residuals, residuals, strict=True))
        if self._is_traced and not self.is_linear:
            return transposed(self.pull, self.output_types)(residuals, tangents)
        seeds = _filled(self._inputs, self._wanted, tangents)
        if self.is_linear:
            known |= {Slot("input", i): seeds[i] for i in self._linear}
            outputs = self._cross(self._forward, known, ())
            return [outputs[i] for i in self.smooth]
        if self._tangent is None:
            raise _missing(self._forward, "forward mode (jvp, jacfwd)", "def_tangent")
        return self._cross(self._tangent, known, seeds)

    def pull(self, residuals: Arrays, cotangents: Arrays) -> Arrays:
        if self._backward is None:
            raise _missing(self._forward, "reverse mode (grad, vjp)", "def_backward")
        if self._is_traced or is_eager():
            return self._pull_directly(residuals, cotangents)
        # As a linear map, the host's backward pass can itself be differentiated and transposed.
        return linear_map(self._pull_directly, self.push, residuals, cotangents, self.input_types)

    def _pull_directly(self, residuals: Arrays, cotangents: Arrays) -> Arrays:
        assert self._backward is not None
        known = dict(zip(self.residuals, residuals, strict=True))
        seeds = _filled(self._outputs, self.smooth, cotangents)
        if self._is_traced:
            return _trace_backward(self._backward, self._operands(self._backward, known, seeds))
        return self._cross(self._backward, known, seeds)


def _taking_ticket(call: Any) -> Any:
    is_on_host = call is not None and not call.rule.traced
    return dataclasses.replace(call, takes_ticket=True) if is_on_host else call


def _filled(avals: Sequence[ShapedArray], positions: Sequence[int], values: Arrays) -> list[Any]:
    """`values` at `positions`, and zeros elsewhere, of the arrays' own dtypes: never float0."""
    arrays = replaced([None] * len(avals), positions, values)
    return [ad.zeros_like_aval(a) if x is None else x for a, x in zip(avals, arrays, strict=True)]


def _linear_inputs(call: Call) -> frozenset[int]:
    spans, interface = call.layout.leaves_of_arguments(), call.op.interface
    positions = [
        p for name in call.op.options.linear for p in interface.positions(name, len(spans))
    ]
    leaves = [leaf for position in positions for leaf in spans[position]]
    return frozenset(leaf for leaf in leaves if call.layout.inputs[leaf].differentiable)


def _trace_backward(call: Call, operands: Arrays) -> Arrays:
    """Run a backward rule written in JAX, mapped over the call's batch axes."""
    invoke, read = invoker(call, ()), reader(call)

    def mapped(*arrays: jax.Array, axis: int) -> list[jax.Array]:
        if axis == len(call.looped):
            leaves = read(invoke(*arrays))
            return [Expected(call, call.returned[i], ()).traced(leaves[i]) for i in call.kept]
        size = next((len(x) for x in arrays if len(x) != 1), 1)
        dims = [0 if len(x) == size else None for x in arrays]
        arrays = tuple(x if len(x) == size else x[0] for x in arrays)
        gradients = jax.vmap(functools.partial(mapped, axis=axis + 1), dims)(*arrays)
        return [
            jnp.sum(gradient, 0, keepdims=True) if summed[axis] else gradient
            for gradient, summed in zip(gradients, call.summed, strict=True)
        ]

    return vary_alike(mapped(*operands, axis=0), like=operands)


def _missing(call: Call, what: str, rule: str) -> MissingRuleError:
    name = call.op.name
    others = {
        "def_backward": f"call `{name}.def_numeric_gradient()`, or use stop_gradient on its inputs",
        "def_tangent": "write backward in JAX with `def_backward(traced=True)`, or set `linear`",
    }
    remedy = call.op.remedy or f"Add one with `@{name}.{rule}`, {others[rule]}."
    return MissingRuleError(f"custom op '{name}' has no rule for {what}. {remedy}")


def _refuse_second_derivative(call: Call, *_: Arrays) -> NoReturn:
    name = call.op.name
    remedy = call.op.remedy or (
        f"Write backward in JAX, with `@{name}.def_backward(traced=True)`; it may call other "
        "custom ops."
    )
    raise MissingRuleError(
        f"custom op '{name}' has no second derivative: its {call.rule.kind} rule runs on the "
        f"host. {remedy}"
    )


def _jvp(operands: Arrays, tangents: Sequence[Any], *, call: Call, **_: Any) -> tuple[Any, Any]:
    wanted = [
        i
        for i, tangent in enumerate(tangents)
        if not isinstance(tangent, ad.Zero) and call.operands[i].differentiable
    ]
    if not wanted or not any(spec.differentiable for spec in call.results):
        results = host_call_p(*operands, call=call)
        return results, [_no_tangent(x) for x in results]
    vectors = [tangents[i] for i in wanted]
    if call.rule.kind != "forward":
        # Refused only when used: stop_gradient may yet discard it.
        refuse = functools.partial(_refuse_second_derivative, call)
        results = host_call_p(*operands, call=call)
        return results, linear_map(refuse, refuse, (), vectors, tangent_types(results))
    avals = tuple(map(jax.typeof, operands))
    key = (avals, *wanted, call.op.backward, call.op.tangent, jax.sharding.get_abstract_mesh())
    derivative = call.cached(key, _Derivative, call, avals, wanted, True)
    results = host_call_p(*operands, call=derivative.saving)

    residuals = []
    for slot in derivative.residuals:
        if slot == _TICKET:
            residuals.append(results[-1])
            continue
        value = (operands if slot.role == "input" else results)[slot.position]
        residuals.append(lax.stop_gradient(value) if derivative.is_constant_in(slot) else value)
    moved = linear_map(
        derivative.push, derivative.pull, residuals, vectors, derivative.output_types
    )
    results, count = results[: len(call.results)], len(derivative.no_tangents)
    zeros = [*derivative.no_tangents, *map(_no_tangent, results[count:])]
    return results, replaced(zeros, derivative.smooth, moved)


def _no_tangent(x: jax.Array) -> ad.Zero:
    return ad.Zero(jax.typeof(x).to_tangent_aval())


def _transpose(cotangents: Sequence[Any], *operands: Any, call: Call, **_: Any) -> list[Any]:
    wanted = [i for i, x in enumerate(operands) if ad.is_undefined_primal(x)]
    if call.rule.kind != "forward" or not _linear_inputs(call).issuperset(wanted):
        labels = ", ".join(call.operands[i].label for i in wanted)
        raise TypeError(
            f"custom op '{call.op.name}' cannot be transposed in {labels}. If it is linear there, "
            "declare that with `linear=(...)`."
        )
    avals = [x.aval if ad.is_undefined_primal(x) else jax.typeof(x) for x in operands]
    derivative = _Derivative(call, avals, wanted, saves=False)
    residuals = [
        derivative.zeros(slot) if derivative.is_constant_in(slot) else operands[slot.position]
        for slot in derivative.residuals
    ]
    seeds = [ad.instantiate_zeros(cotangents[i]) for i in derivative.smooth]
    return replaced([None] * len(operands), wanted, derivative.pull(residuals, seeds))


# JAX reads the signature for each eager gradient, which would cost more than a small op does.
_jvp.__signature__ = inspect.signature(_jvp)  # type: ignore[attr-defined]
ad.primitive_jvps[host_call_p] = _jvp
ad.primitive_transposes[host_call_p] = _transpose
