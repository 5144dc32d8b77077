"""One column of a Jacobian, by finite differences with a step that suits the function.

A smooth function is settled by two small steps that agree. Failing that, a ladder of steps is
tried, and each result takes the rung that its neighbours confirm best: rounding and a solver's
noise spoil the small steps, and curvature the large ones.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxops._bridge.plan import Plan, Shape, Slot, on_host
from jaxops._bridge.run.context import Context
from jaxops._bridge.run.saved import latest_run
from jaxops._bridge.run.user_code import Step, evaluator
from jaxops._bridge.statics import Statics
from jaxops._core.dtypes import in_double

COLUMN = Slot("column")
"""Counts the real numbers of the wanted inputs. A complex one is two: its real part comes first."""

_RATIO = 2.7
"""Between neighbouring steps. It is no round number, or rounded results would agree by design."""
_RUNGS = 14
_LARGEST = 0.53
"""The largest step, as a fraction of the input, or of 1 for a small input."""
_ACCEPTED = 0.02
"""The relative error beyond which no slope is returned."""


def real_count(spec: Any) -> int:
    return math.prod(spec.shape) * (2 if spec.dtype.kind == "c" else 1)


def one_column(plan: Plan, batch: Shape) -> Step:
    assert plan.inner is not None
    layout, host_dtype, (given_step,) = plan.layout, plan.convention.host_dtype, plan.settings
    forward, outputs = evaluator(plan.inner, ()), [layout.outputs[i] for i in layout.smooth]
    starts = [0, *itertools.accumulate(real_count(layout.inputs[i]) for i in plan.wanted)]
    ends = list(itertools.accumulate(map(real_count, outputs)))
    eps = max(float(jnp.finfo(on_host(spec.dtype, host_dtype)).eps) for spec in outputs)
    needed = min(8 * float(jnp.finfo(spec.dtype).eps) for spec in outputs)

    def step(statics: Statics, _: None, *buffers: Any) -> None:
        arrays = [buffer.__array__() for buffer in buffers]
        inputs = [x.astype(on_host(x.dtype, host_dtype), "C") for x in arrays[: len(layout.inputs)]]
        column = int(arrays[len(inputs)])
        which = bisect.bisect(starts, column) - 1
        x, place = inputs[plan.wanted[which]], column - starts[which]
        numbers = x.reshape(-1).view(x.real.dtype)

        def evaluate() -> np.ndarray:
            latest_run[0] = []
            results = forward(statics, Context(), inputs)
            return np.concatenate(
                [in_double(results[i]).ravel().view(float) for i in layout.smooth]
            )

        line = _Line(evaluate, numbers, place, eps)
        if given_step is None:
            slopes = _Search(line, needed, ends).slopes()
        else:
            slopes = line.estimate(given_step).slope if line.can_take(given_step) else None
        if slopes is None:
            index = np.unravel_index(place // (numbers.size // x.size), x.shape)
            where = f"{layout.inputs[plan.wanted[which]].label}{list(map(int, index)) or ''}"
            raise ValueError(_no_step(plan, f"{where} = {line.centre}", given_step))
        for target, part in zip(arrays[len(plan.operands) :], np.split(slopes, ends), strict=False):
            target[...] = part.view(complex if target.dtype.kind == "c" else float).reshape(
                target.shape
            )

    return step


def _no_step(plan: Plan, where: str, given: float | None) -> str:
    if given is not None:
        return (
            f"{plan.where}: step={given} is too small to change {where}. "
            "Pass a larger `step`, or set host_dtype=np.float64."
        )
    return (
        f"{plan.where}: no step gives a reliable slope at {where}: the result is too coarsely "
        "rounded, noisy or steep there. Choose one with def_numeric_gradient(step=...), or make "
        "the result more precise, as with host_dtype=np.float64."
    )


class _Estimate(NamedTuple):
    """For each real number of the results."""

    slope: np.ndarray
    bend: np.ndarray
    """How far the slopes on the two sides differ."""
    rounding: np.ndarray
    change: np.ndarray
    flat_sides: np.ndarray
    """On how many sides it did not change at all."""


class _Line:
    """The results, as one of the input numbers moves."""

    def __init__(
        self, evaluate: Callable[[], np.ndarray], numbers: np.ndarray, place: int, eps: float
    ) -> None:
        self._evaluate, self._numbers, self._place = evaluate, numbers, place
        self.centre, self.values = float(numbers[place]), evaluate()
        self._input_eps = float(jnp.finfo(numbers.dtype).eps)
        self.eps = max(eps, self._input_eps)
        self.at = functools.cache(self._at)

    def can_take(self, step: float) -> bool:
        return not step < 2 * self._input_eps * abs(self.centre)

    def _at(self, step: float) -> tuple[float, np.ndarray]:
        """The step that the dtype could take, and each result's change: NaN outside the domain."""
        try:
            with np.errstate(all="ignore"):
                self._numbers[self._place] = self.centre + step
                step = float(self._numbers[self._place]) - self.centre
                change = self._evaluate() - self.values
        except Exception:
            change = np.full_like(self.values, np.nan)
        return step, np.where(np.isfinite(change), change, np.nan)

    @np.errstate(all="ignore")
    def estimate(self, step: float) -> _Estimate:
        (right, up), (left, down) = self.at(step), self.at(-step)
        slope, bend = (up - down) / (right - left), abs(up / right - down / left)
        for near, change, other in ((right, up, down), (left, down, up)):
            if (is_edge := np.isnan(other) & ~np.isnan(change)).any():
                far, further = self.at(2 * near)  # A parabola through three points on one side.
                one_sided = (change * far / near - further * near / far) / (far - near)
                slope, bend = np.where(is_edge, one_sided, slope), np.where(is_edge, 0, bend)
        flat_sides = (up == 0).astype(int) + (down == 0)
        flat_sides[(flat_sides == 1) & np.isnan(up + down)] = 2
        rounding = self.eps * abs(self.values) / step
        return _Estimate(slope, bend, rounding, np.fmax(abs(up), abs(down)), flat_sides)


class _Search:
    """Finds each result's slope. `ends` parts the results into arrays, each with its own units."""

    def __init__(self, line: _Line, needed: float, ends: Sequence[int]) -> None:
        self._line, self._ends = line, ends
        self._tolerance = max(line.eps**0.5, needed)
        size = abs(line.centre)
        self._largest = _LARGEST * max(size, 1)
        # The function's own scale may be the input's, as for log, or 1, as for sin.
        scales = sorted({size or 1, 1}) if not 0.1 < size < 10 else [max(size, 1)]
        # The cube root balances truncation against rounding.
        self._steps = list(filter(line.can_take, (line.eps ** (1 / 3) * s for s in scales)))
        self._slopes = np.full_like(line.values, np.nan)
        self._open = np.isfinite(line.values) & math.isfinite(size)
        self._was_flat = np.zeros_like(self._open)

    @np.errstate(all="ignore")
    def slopes(self) -> np.ndarray | None:
        stages: Any = [functools.partial(self._try_pair, step) for step in self._steps]
        for stage in (*stages, self._find_plateaus, self._climb_ladder):
            if self._open.any():
                stage()
        return None if self._open.any() else self._slopes

    def _settle(self, where: np.ndarray, slopes: Any) -> None:
        self._slopes = np.where(self._open & where, slopes, self._slopes)
        self._open = self._open & ~where

    def _try_pair(self, step: float) -> None:
        near, far = self._line.estimate(step), self._line.estimate(_RATIO * step)
        error = abs(near.slope - far.slope) + near.rounding
        # At a minimum the slope is no measure of its own error, but the curvature is.
        is_parabola = abs(far.bend - _RATIO * near.bend) < 0.2 * far.bend
        allowed = self._tolerance * abs(near.slope) + np.where(is_parabola, near.bend / 100, 0)
        is_flat = (near.flat_sides == 2) | (self._was_flat & (near.flat_sides == 1))
        self._was_flat |= is_flat
        extrapolated = near.slope + (near.slope - far.slope) / (_RATIO**2 - 1)
        self._settle((error <= allowed) & ~is_flat, extrapolated)

    def _find_plateaus(self) -> None:
        """Tell a result that is constant here from one that is rounded, and so flat everywhere."""
        if not (self._open & self._was_flat).any():
            return
        line, largest = self._line, self._largest
        self._settle(self._was_flat & (line.estimate(largest).flat_sides > 0), 0)
        if (self._open & self._was_flat).any():
            nudged = largest * (1 + max(line.eps**0.5 / 4, 8 * line.eps))
            moves = [abs(line.at(s * nudged)[1] - line.at(s * largest)[1]) > 0 for s in (1, -1)]
            self._settle(self._was_flat & moves[0] & moves[1], 0)

    def _climb_ladder(self) -> None:
        line, size = self._line, abs(self._line.centre)
        tops = [self._largest, *([_LARGEST * size] if 0 < size < 1e-3 else [])]
        ladders = [[top / _RATIO**rung for rung in range(_RUNGS)] for top in tops]
        ladders.append([self._steps[0] / _RATIO**rung for rung in range(-1, _RUNGS)])
        best, error = np.full_like(self._slopes, np.nan), np.full_like(self._slopes, np.inf)
        for ladder in ladders:
            rungs = [line.estimate(step) for step in ladder if line.can_take(step)]
            for above, rung, below in zip(rungs, rungs[1:], rungs[2:], strict=False):
                gaps = np.maximum(abs(rung.slope - above.slope), abs(rung.slope - below.slope))
                doubt = np.where(below.flat_sides == 2, np.inf, gaps / _RATIO + rung.rounding)
                # A slope that is known beats any that is not, however small the other's error.
                is_known, was_known = (
                    doubt < _ACCEPTED * abs(rung.slope),
                    error < _ACCEPTED * abs(best),
                )
                is_closer = np.where(
                    is_known, doubt / abs(rung.slope) < error / abs(best), doubt < error
                )
                is_better = np.where(is_known == was_known, is_closer, is_known)
                best, error = (
                    np.where(is_better, rung.slope, best),
                    np.where(is_better, doubt, error),
                )
            self._settle(error <= _ACCEPTED / 10 * abs(best), best)
            if not self._open.any():
                return
        self._settle(error <= _ACCEPTED * abs(best), best)
        self._settle_negligible(np.nan_to_num(best), error)

    def _settle_negligible(self, best: np.ndarray, error: np.ndarray) -> None:
        """A slope near zero has no relative accuracy, and needs none."""
        line = self._line
        known = np.split(abs(np.nan_to_num(self._slopes)), self._ends[:-1])
        steepest = np.concatenate([np.full_like(part, part.max(initial=0)) for part in known])
        change = line.estimate(self._largest).change
        scale = max(
            np.max(abs(line.values), initial=0, where=np.isfinite(line.values)), abs(line.centre)
        )
        self._settle(error <= _ACCEPTED * steepest, best)
        self._settle(error * self._largest <= _ACCEPTED / 2 * change, best)
        is_tiny = self._open & (change <= max(1e-6, 100 * line.eps) * scale)
        if is_tiny.any():
            self._settle(is_tiny & ~self._has_trend(), best)

    def _has_trend(self) -> np.ndarray:
        """Whether changes that look like noise add up, over long steps, to a straight line."""
        steps = [side * self._largest * _RATIO**rung for rung in (3, 4) for side in (1, -1)]
        slopes = np.array([change / step for step, change in map(self._line.at, steps)])
        return np.ptp(slopes, axis=0) < 0.2 * abs(slopes).min(axis=0)
