"""Hand-written backward passes that keep forward mode and higher orders."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from jaxops._core.linear import Arrays, linear_map, replaced, tangent_types, transposed
from jaxops._core.primitive import vary_alike


def differentiable(
    value: Callable[..., jax.Array],
    save: Callable[..., Any],
    backward: Callable[[Any, jax.Array], Sequence[jax.Array | None]],
    *,
    is_linear: bool = False,
    shifts_first: bool = False,
    in_derivatives: Callable[..., jax.Array] | None = None,
) -> Callable[..., jax.Array]:
    """`value`, as a `custom_vjp` that works under every transformation.

    Args:
        value: `value(*inputs)` computes the result.
        save: `save(needs, result, *inputs)` returns what backward needs. `needs` says, for each
            input, whether it is being differentiated.
        backward: `backward(saved, cotangent)` returns a gradient, or `None`, for each input.
        is_linear: `value` is linear in its inputs, and so is its own tangent map.
        shifts_first: `value` only adds something to its first input, whose tangent is then passed
            on as it is. Outside jit, that saves a copy.
        in_derivatives: Another form of `value`, to use where the result is being differentiated.
    """

    def forward(*inputs: Any) -> tuple[jax.Array, Any]:
        values = [x.value for x in inputs]
        # Not a bare formula, so that higher orders get the hand-written slope too.
        result = (differentiable(in_derivatives, save, backward) if in_derivatives else op)(*values)
        return result, save([x.perturbed for x in inputs], result, *values)

    reverse_only = jax.custom_vjp(value)
    reverse_only.defvjp(forward, lambda saved, g: tuple(backward(saved, g)), symbolic_zeros=True)
    # JAX can transpose `value`, where it is linear, but not a custom_vjp.
    op = jax.custom_jvp(value)
    jvp = functools.partial(_jvp, reverse_only, op if is_linear else None)
    op.defjvp(
        functools.partial(_shifted_jvp, op, jvp) if shifts_first else jvp, symbolic_zeros=True
    )
    return lambda *inputs: op(*vary_alike(inputs))


def _shifted_jvp(
    op: Callable[..., jax.Array], jvp: Callable[..., Any], inputs: Arrays, tangents: Sequence[Any]
) -> tuple[jax.Array, jax.Array]:
    first, *others = tangents
    if all(isinstance(tangent, SymbolicZero) for tangent in others):
        return op(*inputs), first
    result, shift = jvp(inputs, [SymbolicZero(jax.typeof(inputs[0])), *others])
    return result, shift if isinstance(first, SymbolicZero) else first + shift


def _jvp(
    op: Callable[..., jax.Array], linear: Any, inputs: Arrays, tangents: Sequence[Any]
) -> tuple[jax.Array, jax.Array]:
    """The tangent of a `custom_vjp`: the linear map whose transpose is its pullback."""
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]
    result, pullback = jax.vjp(
        lambda *values: op(*replaced(inputs, moving, values)), *(inputs[i] for i in moving)
    )
    residuals, tree = jax.tree.flatten(pullback)
    input_types, like = tangent_types(inputs), tangent_types([result])

    def pull(residuals: Arrays, cotangents: Arrays) -> Arrays:
        return list(jax.tree.unflatten(tree, residuals)(*cotangents))

    def push_linear(residuals: Arrays, vectors: Arrays) -> Arrays:
        zeros = map(jax.interpreters.ad.zeros_like_aval, input_types)
        return [linear(*replaced(list(zeros), moving, vectors))]

    push = push_linear if linear else transposed(pull, like)
    (tangent,) = linear_map(push, pull, residuals, [tangents[i] for i in moving], like)
    return result, tangent
