"""Checking what an op declares about itself: its equation, and where it is linear."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops import CustomOp
from jaxops._core.dtypes import in_double
from jaxops._extension import implicit_residual, linear_leaves


def check_declarations(op: CustomOp, args: Sequence[Any], params: Mapping[str, Any]) -> None:
    _check_residual(op, args, params)
    _check_linear(op, args, params)


def _tolerance(arrays: Sequence[Any]) -> float:
    """What a solver may leave, or else rounding."""
    dtypes = [x.dtype for x in arrays if jnp.issubdtype(x.dtype, jnp.inexact)]
    return max(1e-4, *(min(200 * float(jnp.finfo(dtype).eps), 0.05) for dtype in dtypes))


def _largest(arrays: Sequence[Any]) -> float:
    return max((float(abs(in_double(x)).max(initial=0)) for x in arrays), default=0.0)


def _check_residual(op: CustomOp, args: Sequence[Any], params: Mapping[str, Any]) -> None:
    if (found := implicit_residual(op, args, params)) is None:
        return
    residual, solution = found
    # A residual has no natural size, so it is compared with what a wrong solution would leave.
    rng, size = np.random.default_rng(0), _largest(solution) or 1.0
    errors = [np.asarray(size * rng.choice([-1, 1], x.shape), x.dtype) for x in solution]
    at_solution, for_errors = jax.jvp(residual, [solution], [errors])
    if not _largest(at_solution) <= 10 * _tolerance(solution) * _largest(for_errors):
        raise AssertionError(
            f"check_op: the residual is not zero at the solution: it reaches "
            f"{_largest(at_solution):.3g}. The def_implicit rule must be the equation that forward "
            "solves, and forward must converge."
        )


def _check_linear(op: CustomOp, args: Sequence[Any], params: Mapping[str, Any]) -> None:
    if (found := linear_leaves(op, args, params)) is None:
        return
    fn, first = found
    rng = np.random.default_rng(0)
    second: Any = [np.asarray(rng.normal(0, _largest([x]) or 1, x.shape), x.dtype) for x in first]
    mixed: Any = [np.asarray(a / 2 - 3 * b, a.dtype) for a, b in zip(first, second, strict=True)]
    for actual, a, b in zip(*map(fn, (mixed, first, second)), strict=True):
        gap = _largest([in_double(actual) - in_double(a) / 2 + 3 * in_double(b)])
        if not gap <= _tolerance([actual]) * _largest([a, 3 * in_double(b)]):
            raise AssertionError(
                f"check_op: the op is not linear in the inputs that `linear` names: f(a/2 - 3b) is "
                f"off from f(a)/2 - 3f(b) by {gap:.3g}. They must be linear jointly, with no "
                "offset."
            )
