"""Derivatives by central differences."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxops._bridge.call import Call
from jaxops._bridge.invoke import returned_tree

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

    def backward(*arrays: np.ndarray) -> Any:
        seeds, inputs = arrays[: len(layout.outputs)], arrays[len(layout.outputs) :]
        gradients = [np.zeros_like(_wide(x)) for x in inputs]
        for leaf, index, unit, columns in slopes(inputs):
            change = sum(
                (_wide(seeds[i]) * c).real.sum() for i, c in zip(smooth, columns, strict=True)
            )
            gradients[leaf][index] += change * unit.conjugate()
        return tree.unflatten(gradients)

    def tangent(*arrays: np.ndarray) -> Any:
        seeds, inputs = arrays[: len(layout.inputs)], arrays[len(layout.inputs) :]
        tangents = [_wide(np.zeros(spec.shape, spec.dtype)) for spec in layout.outputs]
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

    def difference(step: float) -> list[np.ndarray]:
        ends, values = [], []
        for sign in (1, -1):
            x[index] = centre + sign * step * unit
            ends.append(x[index].item())  # The step that the dtype could take.
            values.append(evaluate(inputs))
        x[index] = centre
        width = abs(ends[0] - ends[1])
        return [(_wide(values[0][i]) - _wide(values[1][i])) / width for i in smooth]

    size = abs(centre)
    step = relative * max(size, 1.0)
    if not 0 < size < 0.1:
        return difference(step)
    # A small input may be small on the function's own scale (log at 1e-4), or only near zero (exp).
    # A step in proportion is right for the first and noisy for the second, so it has to earn trust.
    close, closer = difference(relative * size), difference(relative * size * 0.37)
    pairs = zip(close, closer, strict=True)
    agree = all(np.allclose(a, b, rtol=relative / 4, atol=0) for a, b in pairs)
    return close if agree and any(a.any() for a in close) else difference(step)


def _wide(x: np.ndarray) -> np.ndarray:
    return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)
