"""What the derivatives that JAX computes share: they are written for one element of a batch."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import ad

from jaxops._bridge.plan import TAG, Plan
from jaxops._bridge.run.arguments import invoker
from jaxops._bridge.run.results import reader
from jaxops._bridge.statics import Statics
from jaxops._bridge.trace.derivatives.base import Derivative, Values
from jaxops._core.linear import Arrays
from jaxops._core.primitive import vary_alike

Product = Callable[[Values, Statics, Arrays], Arrays]


class InJax(Derivative):
    """A subclass gives `push_one` or `pull_one`, and the other follows by transposing it."""

    is_smooth = True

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
            return list(product(values, statics, vectors))

        residuals = {slot: x for slot, x in values.items() if slot != TAG}
        if not self.site.may_be_replaced(values):
            return self.mapped(one, residuals, list(vectors))
        # The rule may call ops, which must not run on residuals that no forward call made.
        is_genuine = jnp.all(values[TAG] == self.site.tag)
        has_any, others = _genuine_element(is_genuine, lax.stop_gradient(residuals))
        residuals = jax.tree.map(functools.partial(jnp.where, is_genuine), residuals, others)
        run = functools.partial(self.mapped, one)
        types = jax.make_jaxpr(run)(residuals, list(vectors)).out_avals
        zeros = lambda *_: list(map(ad.zeros_like_aval, types))  # noqa: E731
        return lax.cond(has_any, run, zeros, residuals, list(vectors))

    def mapped(self, fn: Callable[..., Any], *trees: Any) -> Any:
        """`fn`, which returns a list, over the site's batch axes."""
        arrays, tree = jax.tree.flatten(trees)
        results = _mapped(
            lambda *xs: fn(*tree.unflatten(xs)), len(self.site.forward.looped), *arrays
        )
        return vary_alike(results, like=arrays)


@jax.custom_batching.custom_vmap
def _genuine_element(is_genuine: jax.Array, residuals: Any) -> tuple[jax.Array, Any]:
    """Its arguments or, under a `vmap` that would run both sides of a `cond`, a genuine element's."""
    return is_genuine, residuals


@_genuine_element.def_vmap
def _(size: int, batched: Any, is_genuine: jax.Array, residuals: Any) -> Any:
    if not batched[0] or not size:
        return _genuine_element(is_genuine, residuals), tuple(batched)

    def first(x: jax.Array, is_batched: bool) -> jax.Array:
        if not is_batched:
            return x
        is_first = jnp.arange(size) == jnp.argmax(
            is_genuine
        )  # A mesh can split this, not a gather.
        return jnp.sum(x, 0, x.dtype, where=jnp.expand_dims(is_first, range(1, x.ndim)))

    results = _genuine_element(is_genuine.any(), jax.tree.map(first, residuals, batched[1]))
    return results, jax.tree.map(lambda _: False, results)


def run_traced(plan: Plan, values: Values, statics: Statics) -> Sequence[Any]:
    """Call a rule that is written in JAX, and give each array that it returns."""
    operands = [values[x.slot] for x in plan.operands]
    return reader(plan)(invoker(plan, (), tuple)(statics, None, operands))


def as_real_vector(arrays: Arrays) -> jax.Array:
    """All the arrays' numbers in order, each complex one as its real and imaginary parts."""
    parts = [jnp.stack([x.real, x.imag], -1) if jnp.iscomplexobj(x) else x for x in arrays]
    dtype = np.result_type(np.float32, *(x.dtype for x in parts if x.dtype.itemsize > 4))
    return jnp.concatenate([x.astype(dtype).ravel() for x in parts])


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
