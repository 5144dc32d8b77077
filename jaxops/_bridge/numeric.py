"""Derivatives by central differences."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxops._bridge.call import Call
from jaxops._bridge.invoke import returned_tree
from jaxops._core.dtypes import in_double

Evaluate = Callable[[Sequence[np.ndarray]], list[np.ndarray]]


def differences(call: Call, evaluate: Evaluate) -> Callable[..., Any]:
    """A backward or tangent rule over flat arrays: the seeds, then the inputs."""
    layout, tree = call.layout, returned_tree(call)
    smooth = [i for i, spec in enumerate(layout.outputs) if spec.differentiable]
    dtypes = [call.op.options.on_host(layout.outputs[i].dtype) for i in smooth]
    precision = max(float(jnp.finfo(dtype).eps) for dtype in dtypes)

    def slopes(inputs: Sequence[np.ndarray]) -> Iterator[tuple[int, Any, complex, list[Any]]]:
        """For each real number in a wanted input: where it is, and the outputs' slopes."""
        for leaf in call.wanted:
            x = inputs[leaf]
            # The cube root balances truncation against rounding.
            relative = max(precision, float(jnp.finfo(x.dtype).eps)) ** (1 / 3)
            for index in np.ndindex(x.shape):
                for unit in (1, 1j) if x.dtype.kind == "c" else (1,):
                    yield (
                        leaf,
                        index,
                        unit,
                        _slope(evaluate, inputs, x, index, unit, relative, smooth),
                    )

    def operands(arrays: Sequence[Any]) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """The seeds, and inputs that may be changed."""
        views = [array.__array__() for array in arrays[: len(call.passed)]]
        own = [x.astype(call.op.options.on_host(x.dtype), "C") for x in views]
        split = len(own) - len(layout.inputs)
        return own[:split], own[split:]

    def backward(*arrays: Any) -> Any:
        seeds, inputs = operands(arrays)
        gradients = [np.zeros_like(in_double(x)) for x in inputs]
        for leaf, index, unit, columns in slopes(inputs):
            change = sum(
                (in_double(seeds[i]) * c).real.sum() for i, c in zip(smooth, columns, strict=True)
            )
            gradients[leaf][index] += change * unit.conjugate()
        return tree.unflatten(gradients)

    def tangent(*arrays: Any) -> Any:
        seeds, inputs = operands(arrays)
        tangents = [in_double(np.zeros(spec.shape, spec.dtype)) for spec in layout.outputs]
        for leaf, index, unit, columns in slopes(inputs):
            for i, column in zip(smooth, columns, strict=True):
                tangents[i] += column * (seeds[leaf][index].item() * unit.conjugate()).real
        return tree.unflatten(tangents)

    return backward if call.rule.kind == "backward" else tangent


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
