"""One call of user code: giving it arrays of its own, and storing what it returns."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxops._bridge.plan import Plan, Result, Shape, on_host
from jaxops._bridge.run import failures, views
from jaxops._bridge.run.arguments import Prepare, invoker, passed
from jaxops._bridge.run.results import Expected, reader, returned_tree
from jaxops._bridge.statics import Statics

Step = Callable[..., Any]
"""Takes the statics, a state, a plan's operands, which it only reads, and its results, to fill.

Each array is NumPy's, or a buffer whose `__array__()` is a view of it. A result that is a sum is
added to. The state is `ctx` for user code itself, and what it returns is the state to save.
"""

as_array = operator.methodcaller("__array__")


def user_code(plan: Plan, batch: Shape) -> Step:
    """The step for user code that sees the batch axes `batch`."""
    first = len(plan.operands)
    returned = [(first + i, y) for i, y in enumerate(plan.results) if y.slot.role == "returned"]
    read = reader(plan)
    puts = [(y.slot.position, _putter(plan, batch, y), index) for index, y in returned]

    def store(result: Any, arrays: Sequence[Any]) -> None:
        leaves = read(result)
        for leaf, put, index in puts:
            put(leaves[leaf], arrays[index].__array__())

    if plan.convention.zero_copy:
        invoke = failures.marking(plan, invoker(plan, batch, views.read_only))
        return views.writing(plan, batch, invoke, puts)
    invoke = failures.marking(plan, invoker(plan, batch, _copier(plan)))
    is_single = len(returned) == 1 and jax.tree_util.treedef_is_leaf(returned_tree(plan))
    if not is_single or any(returned[0][1].summed):
        return lambda statics, ctx, *arrays: store(invoke(statics, ctx, arrays), arrays)

    ((index, (_, spec, _)),) = returned
    shape, dtype, ndarray = (*batch, *spec.shape), spec.dtype, np.ndarray

    def step(statics: Statics, ctx: Any, *arrays: Any) -> None:
        result = invoke(statics, ctx, arrays)
        if type(result) is ndarray and result.dtype is dtype and result.shape == shape:
            arrays[index].__array__()[...] = result
        else:
            store(result, arrays)

    return step


def _copier(plan: Plan) -> Prepare:
    dtypes = [plan.operands[i].spec.dtype for i in passed(plan)]
    wanted = [on_host(dtype, plan.convention.host_dtype) for dtype in dtypes]
    if wanted == dtypes:
        return lambda operands: map(np.ndarray.copy, map(as_array, operands))
    convert = functools.partial(np.ndarray.astype, order="C")
    return lambda operands: map(convert, map(as_array, operands), wanted)


def _putter(plan: Plan, batch: Shape, result: Result) -> Callable[[Any, np.ndarray], None]:
    expected = Expected(plan, result.spec, batch)
    shape, dtype, is_sum = expected.shape, expected.dtype, any(result.summed)
    visible = [summed for summed, loop in zip(result.summed, plan.looped, strict=True) if not loop]
    axes = tuple(axis for axis, summed in enumerate(visible) if summed)

    def put(value: Any, target: np.ndarray) -> None:
        if type(value) is not np.ndarray or value.dtype is not dtype or value.shape != shape:
            value = expected.on_host(value)
        if not is_sum:
            target[...] = value
        else:
            target += value.sum(axes, target.dtype, keepdims=True) if axes else value

    return put


def evaluator(plan: Plan, batch: Shape) -> Callable[..., list[np.ndarray]]:
    """`plan` as a function of `(statics, ctx, operands)`, with new results in the host's dtypes."""
    step = (plan.compute or user_code)(plan, batch)
    shapes = [(*batch, *y.spec.shape) for y in plan.results]
    dtypes = [on_host(y.spec.dtype, plan.convention.host_dtype) for y in plan.results]

    def evaluate(statics: Statics, ctx: Any, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
        results = list(map(np.empty, shapes, dtypes))
        step(statics, ctx, *operands, *results)
        return results

    return evaluate
