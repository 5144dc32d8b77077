"""Choosing between a formula tuned for the CPU and a portable one.

The choice is made at lowering, when the platform is known and every `vmap` has added its axis.
"""

import functools
from collections.abc import Callable
from typing import Any

from jax.extend import core
from jax.interpreters import mlir

from jaxops._core import jax_internals

Formula = Callable[..., Any]
"""A primitive's results in plain JAX, from its operands and parameters."""


def lower_by_platform(
    primitive: core.Primitive, portable: Formula, on_cpu: Callable[..., Formula]
) -> None:
    """Lower to `portable`, and on a CPU to the formula that `on_cpu` picks.

    It is called as `on_cpu(*operand_types, on_one_device=..., **parameters)`.
    """

    def lower(formula: Formula, ctx: Any, *operands: Any, **params: Any) -> Any:
        bound = functools.partial(formula, **params)
        return mlir.lower_fun(bound, primitive.multiple_results)(ctx, *operands)

    def lower_on_cpu(ctx: Any, *operands: Any, **params: Any) -> Any:
        has_mesh = any(not aval.sharding.mesh.empty for aval in ctx.avals_in)
        on_one_device = not has_mesh and jax_internals.device_count(ctx) == 1
        formula = on_cpu(*ctx.avals_in, on_one_device=on_one_device, **params)
        return lower(formula, ctx, *operands, **params)

    mlir.register_lowering(primitive, functools.partial(lower, portable))
    mlir.register_lowering(primitive, lower_on_cpu, "cpu")
