"""One column of a Jacobian, by central differences."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxops._bridge.plan import Plan, Shape, Slot, on_host
from jaxops._bridge.run.saved import Context
from jaxops._bridge.run.user_code import Step, evaluator
from jaxops._bridge.statics import Statics
from jaxops._core.dtypes import in_double

COLUMN = Slot("column")

Evaluate = Callable[[Sequence[np.ndarray]], list[np.ndarray]]


def one_column(plan: Plan, batch: Shape) -> Step:
    assert plan.inner is not None
    layout, host_dtype, forward = plan.layout, plan.convention.host_dtype, evaluator(plan.inner, ())
    dtypes = [on_host(layout.outputs[i].dtype, host_dtype) for i in layout.smooth]
    precision = max(float(jnp.finfo(dtype).eps) for dtype in dtypes)
    columns = [
        (leaf, index, unit)
        for leaf in plan.wanted
        for index in np.ndindex(layout.inputs[leaf].shape)
        for unit in ((1, 1j) if layout.inputs[leaf].dtype.kind == "c" else (1,))
    ]
    count = len(layout.inputs)

    def step(statics: Statics, _: None, *arrays: np.ndarray) -> None:
        inputs = [x.astype(on_host(x.dtype, host_dtype), "C") for x in arrays[:count]]
        leaf, index, unit = columns[arrays[count]]
        # The cube root balances truncation against rounding.
        relative = max(precision, float(jnp.finfo(inputs[leaf].dtype).eps)) ** (1 / 3)
        evaluate = lambda xs: forward(statics, Context(), xs)  # noqa: E731
        slopes = _slope(evaluate, inputs, inputs[leaf], index, unit, relative, layout.smooth)
        for target, slope in zip(arrays[len(plan.operands) :], slopes, strict=True):
            target[...] = slope

    return step


def _slope(
    evaluate: Evaluate,
    inputs: Sequence[np.ndarray],
    x: np.ndarray,
    index: Any,
    unit: complex,
    relative: float,
    smooth: Sequence[int],
) -> list[np.ndarray]:
    centre = x[index].item()

    def difference(step: float) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each output's slope, and how much of it may be rounding."""
        ends, values = [], []
        for sign in (1, -1):
            x[index] = centre + sign * step * unit
            ends.append(x[index].item())  # The step that the dtype could take.
            values.append(evaluate(inputs))
        x[index] = centre
        width = abs(ends[0] - ends[1])
        highs, lows = ([in_double(outputs[i]) for i in smooth] for outputs in values)
        return [
            ((high - low) / width, relative**3 * abs(high) / width)
            for high, low in zip(highs, lows, strict=True)
        ]

    def with_doubt(step: float) -> list[tuple[np.ndarray, np.ndarray]]:
        pairs = zip(difference(step), difference(step * 0.37), strict=True)
        return [(a, np.nan_to_num(abs(a - b) + noise, nan=np.inf)) for (a, noise), (b, _) in pairs]

    size = abs(centre)
    if size == 0 or 0.1 < size < 10:
        return [slope for slope, _ in difference(relative * max(size, 1.0))]
    # The function's own scale may be the input's (log) or 1 (sin). A step in proportion to the
    # input is right for the first and wrong for the second, so it has to earn trust.
    scaled = with_doubt(relative * size)
    if all((doubt <= relative / 8 * abs(slope)).all() for slope, doubt in scaled):
        return [slope for slope, _ in scaled]
    pairs = zip(scaled, with_doubt(max(relative, 4 * relative**3 * size)), strict=True)
    return [np.where(a_doubt < b_doubt, a, b) for (a, a_doubt), (b, b_doubt) in pairs]
