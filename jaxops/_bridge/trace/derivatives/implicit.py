"""`def_implicit` and `def_solve`: the derivative of a solution, by the implicit function theorem.

Where `residual(solution, inputs)` is zero, `A @ dsolution = -B @ dinputs`, with `A` and `B` its
Jacobians. `lax.custom_linear_solve` differentiates that solve by further solves with the same `A`,
so every order shares one factorisation.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.linalg
from jax import lax

from jaxops._bridge.plan import FAILED, HANDLE, TAG, Plan, Returns, Rule, Slot
from jaxops._bridge.run.results import Expected
from jaxops._bridge.statics import Statics
from jaxops._bridge.trace import planning
from jaxops._bridge.trace.derivatives.base import Derivative, Values, read_by
from jaxops._bridge.trace.derivatives.in_jax import InJax, run_traced
from jaxops._bridge.trace.derivatives.real_vectors import as_real_vector, from_real_vector
from jaxops._core.linear import Arrays
from jaxops._core.primitive import vary_alike

_FACTORS = Slot("lu"), Slot("pivots")

Solver = Callable[[Any, Arrays], Arrays]


class Solve(Derivative):
    """The user's solve. It gives no mode by itself: `Implicit` calls it."""


class Implicit(InJax):
    push_rank = pull_rank = 3

    @functools.cached_property
    def _forward(self) -> Plan:
        """The products are written for one element, and `vmap` gives them the batch."""
        return self.site.op.plan_forward(self.site.layout, (), self.site.wanted)

    @functools.cached_property
    def _plan(self) -> Plan:
        layout = self.site.layout
        advice = "Return an array of the solution's size, which is zero at the solution."
        returns = Returns(layout.out_tree, False, layout.outputs, "the residual for ", advice)
        solution = layout.out_tree, planning.output_operands(layout)
        results = planning.results(returns, layout.smooth, ())
        return planning.plan_rule(
            self.site.op, self.given, self._forward, returns, results, solution
        )

    @functools.cached_property
    def _solves(self) -> list[Plan]:
        """The plans for the user's solve and its transpose, if there is one."""
        op, layout = self.site.op, self.site.layout
        if (rule := op.derivatives.get(Solve)) is None:
            return []
        advice = "Return an array of the right-hand side's shape."
        returns = Returns(layout.out_tree, False, layout.outputs, "the solve for ", advice)
        results = planning.results(returns, layout.smooth, ())
        rhs = layout.out_tree, planning.seed_operands(layout.outputs, fills_batch=True)
        return [
            planning.plan_rule(op, rule, self._forward, returns, results, rhs, {"transpose": flag})
            for flag in (False, True)
        ]

    @property
    def rules(self) -> list[Rule]:
        return [self.given, *(plan.rule for plan in self._solves)]

    @property
    def needs(self) -> Sequence[Slot]:
        return [slot for plan in (self._plan, *self._solves) for slot in read_by(plan)]

    def residual(self, values: Values, statics: Statics) -> list[jax.Array]:
        """For one element, with an array for each output that has a derivative."""
        leaves, residuals = run_traced(self._plan, values, statics), []
        for result in self._plan.results:
            spec, value = result.spec, leaves[result.slot.position]
            if hasattr(value, "reshape") and value.size == math.prod(spec.shape):
                value = value.reshape(spec.shape)
            residuals.append(Expected(self._plan, spec).traced(value))
        return vary_alike(residuals, like=list(values.values()))

    def _in(self, slots: Sequence[Slot], values: Values, statics: Statics) -> tuple[Any, Arrays]:
        """The residual as a function of the arrays at `slots`, and those arrays."""

        def residual(arrays: Arrays) -> list[jax.Array]:
            return self.residual({**values, **dict(zip(slots, arrays, strict=True))}, statics)

        specs = {"input": self.site.layout.inputs, "output": self.site.layout.outputs}
        # An input that the rule does not name has no effect on it.
        unnamed = lambda slot: jnp.zeros(*specs[slot.role][slot.position][:2])  # noqa: E731
        arrays = [values[slot] if slot in values else unnamed(slot) for slot in slots]
        return residual, vary_alike(arrays, like=list(values.values()))

    def _in_solution(self, values: Values, statics: Statics) -> tuple[Any, Arrays]:
        return self._in([Slot("output", i) for i in self.site.layout.smooth], values, statics)

    def _in_inputs(self, values: Values, statics: Statics) -> tuple[Any, Arrays]:
        return self._in([Slot("input", i) for i in self.site.wanted], values, statics)

    def prepare(self, values: Values, statics: Statics) -> Values | None:
        if self._solves or self.site.may_be_replaced(values):
            return None
        arrays = {slot: x for slot, x in values.items() if slot not in (TAG, FAILED, HANDLE)}
        factors = self.mapped(functools.partial(self._factors, statics=statics), arrays)
        return {**values, **dict(zip(_FACTORS, factors, strict=True))}

    def _factors(self, values: Values, statics: Statics) -> list[jax.Array]:
        residual, solution = self._in_solution(lax.stop_gradient(values), statics)

        def of_vector(vector: jax.Array) -> jax.Array:
            return as_real_vector(residual(from_real_vector(vector, solution)))

        return list(jax.scipy.linalg.lu_factor(jax.jacfwd(of_vector)(as_real_vector(solution))))

    def _solvers(self, values: Values, statics: Statics) -> Sequence[Solver]:
        """Those for `A` and for its transpose, as `lax.custom_linear_solve` calls them."""
        if self._solves:
            return [
                functools.partial(self._on_host, plan, values, statics) for plan in self._solves
            ]
        is_prepared = _FACTORS[0] in values
        factors = [values[s] for s in _FACTORS] if is_prepared else self._factors(values, statics)

        def solve(_: Any, rhs: Arrays) -> Arrays:
            return from_real_vector(jax.scipy.linalg.lu_solve(factors, as_real_vector(rhs)), rhs)

        def solve_transposed(_: Any, rhs: Arrays) -> Arrays:
            # With JAX's convention for complex numbers, this is the transpose of `solve`.
            vector = as_real_vector([x.conj() for x in rhs])
            solution = jax.scipy.linalg.lu_solve(factors, vector, trans=1)
            return [x.conj() for x in from_real_vector(solution, rhs)]

        return solve, solve_transposed

    def _on_host(self, plan: Plan, values: Values, statics: Statics, _: Any, rhs: Arrays) -> Arrays:
        return list(self.site.call(plan, {**values, **self.output_seeds(rhs)}, statics))

    def push_one(self, values: Values, statics: Statics, tangents: Arrays) -> Arrays:
        residual, inputs = self._in_inputs(values, statics)
        rhs = [-x for x in jax.jvp(residual, [inputs], [vary_alike(tangents, inputs)])[1]]
        _, times_a = jax.linearize(*self._in_solution(values, statics))
        return lax.custom_linear_solve(times_a, rhs, *self._solvers(values, statics))

    def pull_one(self, values: Values, statics: Statics, cotangents: Arrays) -> Arrays:
        solve, solve_transposed = self._solvers(values, statics)
        _, pullback = jax.vjp(*self._in_solution(values, statics))
        rhs = [-x for x in cotangents]
        adjoint = lax.custom_linear_solve(lambda v: pullback(v)[0], rhs, solve_transposed, solve)
        return jax.vjp(*self._in_inputs(values, statics))[1](adjoint)[0]
