"""Finite differences that know their own error, for `check_op`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core.dtypes import in_double
from jaxops._core.linear import replaced

_STEPS = 10
"""How many steps are taken below the smaller of the input's size and 1."""


class Differences:
    """Of `fn`'s results, weighted by `cotangents`. `eps` is that of its least precise array."""

    def __init__(
        self, fn: Callable[..., Any], inputs: Sequence[Any], cotangents: Sequence[Any], eps: float
    ) -> None:
        self._fn, self._cotangents, self._eps = jax.jit(fn), list(map(in_double, cotangents)), eps
        self._inputs, self._dtypes = list(map(in_double, inputs)), [x.dtype for x in inputs]
        self._evaluate = self._in_float64 if self._works_in_float64() else self._as_given
        self._result_eps = max(float(jnp.finfo(y.dtype).eps) for y in self._evaluate(self._inputs))

    def _in_float64(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"):
            return list(map(np.asarray, self._fn(*inputs)))

    def _as_given(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return list(map(np.asarray, self._fn(*map(np.asarray, inputs, self._dtypes))))

    def _works_in_float64(self) -> bool:
        """Code may insist on its dtype, or be another function in another one."""
        expected = list(map(in_double, self._as_given(self._inputs)))
        try:
            actual = self._in_float64(self._inputs)
        except Exception:
            return False
        sizes = [np.max(np.abs(y), initial=0, where=np.isfinite(y)) for y in expected]
        return all(
            np.allclose(a, e, 0, min(200 * self._eps, 0.05) * size, equal_nan=True)
            for a, e, size in zip(map(in_double, actual), expected, sizes, strict=True)
        )

    def _difference(self, position: int, direction: np.ndarray, step: float) -> tuple[float, float]:
        """One central difference, and what a relative error of 1 in the results would do to it."""
        x = self._inputs[position]
        try:
            points = ([x + step * direction], [x - step * direction])
            ends = [self._evaluate(replaced(self._inputs, [position], p)) for p in points]
        except Exception:  # The step left the function's domain.
            return math.nan, math.nan
        change = size = 0.0
        for cotangent, *pair in zip(self._cotangents, *ends, strict=True):
            high, low = map(in_double, pair)
            moved = high != low  # An infinite result that stays so has no slope.
            change += (cotangent * (high - low))[moved].sum().real
            size += float(np.linalg.norm(high[moved]))
        return change / (2 * step), size / (2 * step)

    def slope(self, position: int, direction: np.ndarray) -> tuple[float, float]:
        """The derivative in one input along `direction`, or NaN, and its uncertainty.

        Central differences at falling steps are extrapolated in pairs. Large steps suffer from
        curvature and small ones from rounding, so the best is where neighbours agree the most.
        """
        sizes = np.abs(self._inputs[position][direction != 0])
        largest, smallest = max(sizes.max(), 0.5), np.min(sizes, initial=0.5, where=sizes > 0)
        count = _STEPS + min(int(math.log(largest / smallest, 3)), 3 * _STEPS)
        with np.errstate(all="ignore"):
            steps = largest * 0.11 / 3.0 ** np.arange(count)
            slopes, scales = np.array([self._difference(position, direction, s) for s in steps]).T
            finite = slopes[np.isfinite(slopes)]
            if not finite.size:
                return math.nan, math.nan
            # Slopes that end in zeros are flat, unless the last one before them was near rounding.
            last = max(np.flatnonzero(np.nan_to_num(slopes)), default=None)
            if last is None:
                return 0.0, 0.0
            rounding = self._eps * (scales[last] / abs(slopes[last]) + sizes.max() / steps[last])
            if finite[-1] == 0 and rounding < 0.01:
                return 0.0, 0.0
            noises = np.where(slopes == 0, np.inf, self._result_eps * scales)
            extrapolated = slopes[1:] + np.diff(slopes) / 8
            gaps = np.abs(np.diff(extrapolated))
            doubts = np.maximum(gaps[:-1], gaps[1:]) + noises[2:-1]
        if not np.isfinite(doubts).any():
            return finite[0], math.inf
        best = int(np.nanargmin(doubts))
        return extrapolated[best + 1], 2 * doubts[best]
