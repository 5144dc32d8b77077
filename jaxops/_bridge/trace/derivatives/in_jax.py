"""What the derivatives that JAX computes share: they are written for one element of a batch."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import ad

from jaxops._bridge.plan import FAILED, TAG, Plan, Slot
from jaxops._bridge.run.arguments import Writer, passed
from jaxops._bridge.run.results import reader
from jaxops._bridge.statics import Statics
from jaxops._bridge.trace.derivatives.base import Derivative, Values
from jaxops._core.linear import Arrays
from jaxops._core.primitive import vary_alike

Product = Callable[[Values, Statics, Arrays], Arrays]


class InJax(Derivative):
    """A subclass gives `push_one` or `pull_one`, and the other follows by transposing it."""

    is_smooth = True
    may_call_ops = True
    """Whether the products run code of the user's."""

    def push_one(self, values: Values, statics: Statics, tangents: Arrays) -> Arrays:
        specs = [self.site.layout.outputs[i] for i in self.site.layout.smooth]
        return _transposed(self.pull_one, specs, values, statics, tangents)

    def pull_one(self, values: Values, statics: Statics, cotangents: Arrays) -> Arrays:
        specs = [self.site.layout.inputs[i] for i in self.site.wanted]
        return _transposed(self.push_one, specs, values, statics, cotangents)

    def push(self, values: Values, statics: Statics, tangents: Arrays) -> Arrays:
        return self._over_batch(self.push_one, values, statics, tangents)

    def pull(self, values: Values, statics: Statics, cotangents: Arrays) -> Arrays:
        gradients = self._over_batch(self.pull_one, values, statics, cotangents)
        axes = [[axis for axis, s in enumerate(summed) if s] for summed in self.site.summed]
        return [
            jnp.sum(x, a, keepdims=True) if a else x for x, a in zip(gradients, axes, strict=True)
        ]

    def _over_batch(
        self, product: Product, values: Values, statics: Statics, vectors: Arrays
    ) -> Arrays:
        def one(values: Values, vectors: Arrays) -> Arrays:
            residuals = {slot: x for slot, x in values.items() if slot not in (TAG, FAILED)}
            has_failed = values.get(FAILED, np.False_)

            def run(residuals: Values) -> Arrays:
                return vary_alike(product(residuals, statics, vectors), like=[*values.values()])

            if self.may_call_ops and (TAG in values or FAILED in values):
                has_tag = values[TAG][0] == self.site.tag if TAG in values else True
                run = functools.partial(_where_genuine, run, has_tag & ~has_failed)
            if self.site.forward.convention.nan_on:
                return _with_failures(run, residuals, vectors, has_failed)
            return run(residuals)

        return self.mapped(one, self.site.essential(values), list(vectors))

    def output_seeds(self, cotangents: Arrays) -> Values:
        """One element's seed for each output: its cotangent, or else zeros."""
        layout = self.site.layout
        given = dict(zip(layout.smooth, cotangents, strict=True))
        return {
            Slot("seed", i): given[i] if i in given else jnp.zeros(spec.shape, spec.dtype)
            for i, spec in enumerate(layout.outputs)
        }

    def mapped(self, fn: Callable[..., Any], *trees: Any) -> Any:
        """`fn`, which returns a list, over the site's batch axes."""
        leaves, tree = jax.tree.flatten(trees)
        arrays = list(map(_as_array, leaves))
        results = _mapped(
            lambda *xs: fn(*jax.tree.unflatten(tree, xs)), len(self.site.forward.looped), *arrays
        )
        return vary_alike(results, like=arrays)


def _as_array(x: Any) -> Any:
    """Outside jit, a Python number that was given to `jvp` or `vjp` is still one."""
    if not isinstance(x, int | float | complex):
        return x
    # Through NumPy, since inside a trace `jnp.asarray` may return a number as it is.
    return jnp.asarray(np.asarray(x, jax.typeof(x).dtype))


def _with_failures(
    run: Callable[[Values], Arrays], residuals: Values, vectors: Arrays, has_failed: Any
) -> Arrays:
    """NaN after a failure, except that all-zero vectors give zero, to every order."""
    floats = [x for x in residuals.values() if jnp.issubdtype(x.dtype, jnp.inexact)]
    is_bad = functools.reduce(jnp.logical_or, [~jnp.isfinite(x).all() for x in floats], has_failed)
    is_masked = functools.reduce(jnp.logical_and, [(x == 0).all() for x in vectors], is_bad)
    results = run(_select(is_masked, lax.stop_gradient(residuals), residuals))
    return [jnp.where(is_masked, 0, y * jnp.where(has_failed, np.nan, 1.0)) for y in results]


def _where_genuine(run: Callable[[Values], Arrays], is_genuine: Any, residuals: Values) -> Arrays:
    """`run(residuals)`, or anything at all if no successful forward call made those."""
    has_any, others = _genuine_element(is_genuine, lax.stop_gradient(residuals))
    residuals = _select(is_genuine, residuals, others)
    types = jax.make_jaxpr(run)(residuals).out_avals
    return lax.cond(has_any, run, lambda _: list(map(ad.zeros_like_aval, types)), residuals)


def _select(condition: Any, chosen: Values, otherwise: Values) -> Values:
    return jax.tree.map(functools.partial(jnp.where, condition), chosen, otherwise)


@jax.custom_batching.custom_vmap
def _genuine_element(is_genuine: jax.Array, residuals: Any) -> tuple[jax.Array, Any]:
    """Its arguments or, under `vmap`, which runs both sides of a `cond`, a genuine element's."""
    return is_genuine, residuals


@_genuine_element.def_vmap
def _(size: int, batched: Any, is_genuine: jax.Array, residuals: Any) -> Any:
    if not batched[0] or not size:
        return _genuine_element(is_genuine, residuals), tuple(batched)

    def first(x: jax.Array, is_batched: bool) -> jax.Array:
        if not is_batched:
            return x
        # A masked sum, since a mesh cannot split a gather.
        is_first = jnp.arange(size) == jnp.argmax(is_genuine)
        return jnp.sum(x, 0, x.dtype, where=jnp.expand_dims(is_first, range(1, x.ndim)))

    results = _genuine_element(is_genuine.any(), jax.tree.map(first, residuals, batched[1]))
    return results, jax.tree.map(lambda _: False, results)


def run_traced(plan: Plan, values: Values, statics: Statics) -> Sequence[Any]:
    """Call a rule that is written in JAX, and give each array that it returns."""
    writer = Writer(plan, ())
    call = writer.call(plan.rule.fn, [f"x{i}" for i in passed(plan)])
    rule = writer.function([], f"return {call}")
    try:
        result = rule(statics, None, *(values[x.slot] for x in plan.operands))
    except jax.errors.JAXTypeError as error:
        error.add_note(
            f"Raised in {plan.where}. JAX traces this rule: write it with jax.numpy, and make "
            "any host code that it needs a custom op."
        )
        raise
    return reader(plan)(result)


def _mapped(fn: Callable[..., Any], rank: int, *arrays: jax.Array) -> Any:
    if not rank:
        return fn(*arrays)
    size = next((len(x) for x in arrays if len(x) != 1), 1)
    axes = [0 if len(x) == size else None for x in arrays]
    arrays = tuple(x if len(x) == size else x[0] for x in arrays)
    return jax.vmap(functools.partial(_mapped, fn, rank - 1), axes)(*arrays)


def _transposed(
    product: Product, specs: Sequence[Any], values: Values, statics: Statics, vectors: Arrays
) -> Arrays:
    # Unlike linear_transpose, vjp also gets through code that does not look linear to JAX.
    like = [*values.values(), *vectors]
    zeros = vary_alike([jnp.zeros(spec.shape, spec.dtype) for spec in specs], like)
    _, pullback = jax.vjp(lambda zeros: vary_alike(product(values, statics, zeros), like), zeros)
    return pullback(vary_alike(vectors, like))[0]
