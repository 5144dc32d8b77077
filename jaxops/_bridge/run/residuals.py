"""Running a rule only for the elements whose residuals a successful forward call made.

JAX fills the residuals of a branch that was not taken with zeros, or with another branch's, and
libraries start loops from zeroed ones. The results are discarded, but user code could fail on them.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxops._bridge.plan import FAILED, HANDLE, TAG, Plan, Shape
from jaxops._bridge.run.batch import BATCH_INDEX
from jaxops._bridge.run.store import Store
from jaxops._bridge.run.user_code import Step, as_array
from jaxops._bridge.statics import Statics

Build = Callable[[Plan, Sequence[Shape]], Step]


def where_genuine(plan: Plan, shapes: Sequence[Shape], build: Build, store: Store) -> Step:
    """The step that `build` makes, on those elements. The others get zeros or, if failed, NaN."""
    tag, failed, handle = map(plan.operand_index, (TAG, FAILED, HANDLE))
    if tag is not None and math.prod(shapes[tag]) > 1:
        plan = dataclasses.replace(plan, may_mix_residuals=True)
    step, rank = build(plan, shapes), len(plan.looped)
    usual = {tag: np.uint32(plan.tag).tobytes(), failed: b"\0"}
    checks = [(i, one * math.prod(shapes[i])) for i, one in usual.items() if i is not None]
    if not checks:
        return step
    build = functools.lru_cache(32)(build)

    def run(statics: Statics, _: None, *buffers: Any) -> None:
        for index, expected in checks:
            if buffers[index].__array__().tobytes() != expected:
                break
        else:
            return step(statics, None, *buffers)
        arrays = list(map(as_array, buffers))
        operands, results = arrays[: len(shapes)], arrays[len(shapes) :]
        is_genuine = np.ones([1] * rank, bool) if tag is None else operands[tag][..., 0] == plan.tag
        has_failed = is_genuine & (False if failed is None else operands[failed])
        for result in results:
            result[...] = 0
        if np.any(chosen := is_genuine & ~has_failed):
            _run_some(plan, build, statics, chosen, operands, results)
        elif handle is not None and np.any(has_failed):
            store.release(operands[handle])
        _spoil(plan, has_failed, operands, results)
        return None

    return run


def _spoil(plan: Plan, has_failed: Any, operands: Sequence[Any], results: Sequence[Any]) -> None:
    """Put NaN in the derivative of each failed element, unless its seeds are all zero."""
    rank, is_seeded = len(plan.looped), np.False_
    for operand, x in zip(plan.operands, operands, strict=True):
        if operand.is_vector:
            is_seeded = is_seeded | (x != 0).any(tuple(range(rank, x.ndim)))
    if not np.any(is_spoiled := has_failed & is_seeded):
        return
    for result, y in zip(plan.results, results, strict=True):
        if result.spec.differentiable:
            axes = tuple(axis for axis, summed in enumerate(result.summed) if summed)
            y[np.broadcast_to(np.any(is_spoiled, axes, keepdims=True), y.shape[:rank])] = np.nan


def _run_some(
    plan: Plan, build: Build, statics: Statics, chosen: np.ndarray, operands: Any, results: Any
) -> None:
    """Gather the `chosen` elements along one batch axis, run them, and add their results back."""
    axes = [axis for axis, size in enumerate(chosen.shape) if size > 1]
    places, front = np.nonzero(chosen), range(len(axes))

    def index(x: np.ndarray) -> tuple[np.ndarray, ...]:
        return tuple(places[axis] * (x.shape[axis] > 1) for axis in axes)

    def is_shared(x: np.ndarray) -> bool:
        return all(x.shape[axis] == 1 for axis in axes)

    def gathered(x: np.ndarray) -> np.ndarray:
        rows = np.moveaxis(x, axes, front)[index(x)]
        return np.moveaxis(np.expand_dims(rows, tuple(front[1:])), front, axes)

    operands = [x if is_shared(x) else gathered(x) for x in operands]
    narrowed = []
    for result, y in zip(plan.results, results, strict=True):
        summed = [is_shared(y) if axis in axes else s for axis, s in enumerate(result.summed)]
        narrowed.append(result._replace(summed=tuple(summed)))
    plan, shapes = dataclasses.replace(plan, results=tuple(narrowed)), [x.shape for x in operands]
    parts = list(map(np.empty, plan.result_shapes(shapes), [y.dtype for y in results]))
    try:
        build(plan, tuple(shapes))(statics, None, *operands, *parts)
    except Exception as error:
        if axes[0] in (found := vars(error).get(BATCH_INDEX, {})):
            found |= {axis: int(places[axis][found[axes[0]]]) for axis in axes}
        raise
    for y, part in zip(results, parts, strict=True):
        if is_shared(y):
            y[...] = part
        else:
            rows = np.moveaxis(part, axes, front).squeeze(tuple(front[1:]))
            np.add.at(np.moveaxis(y, axes, front), index(y), rows)
