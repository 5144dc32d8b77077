"""One call of user code: giving it arrays of its own, and storing what it returns."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxops._bridge.plan import Plan, Result, Shape, on_host
from jaxops._bridge.run import failures, views
from jaxops._bridge.run.arguments import Writer, passed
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
    returned = [(i, y) for i, y in enumerate(plan.results) if y.slot.role == "returned"]
    puts = [(y.slot.position, _putter(plan, batch, y), index) for index, y in returned]
    fn, writer = failures.marking(plan, plan.rule.fn), Writer(plan, batch)
    if plan.convention.zero_copy:
        call = writer.call(fn, [f"{writer.name(views.read_only)}(x{i})" for i in passed(plan)])
        return views.writing(plan, batch, writer.function(["out"], f"return {call}"), puts)

    read = reader(plan)

    def store(result: Any, *targets: Any) -> None:
        leaves = read(result)
        for leaf, put, index in puts:
            put(leaves[leaf], targets[index].__array__())

    copies = [_copy(writer, plan, i) for i in passed(plan)]
    if plan.rule.is_numba:  # Numba code that raises never lets go of its arguments.
        call = writer.call(fn, [f"copies[{i}]" for i in range(len(copies))])
        lines = [f"copies = [{', '.join(copies)}]", f"try: result = {call}"]
        lines += ["except Exception as error:", f"    {writer.name(_free)}(copies, error)"]
        lines += ["    raise"]
    else:
        lines = [f"result = {writer.call(fn, copies)}"]
    targets = [f"y{i}" for i in range(len(plan.results))]
    is_single = len(returned) == 1 and jax.tree_util.treedef_is_leaf(returned_tree(plan))
    if is_single and not any(returned[0][1].summed):  # The usual case needs no conversion.
        ((index, (_, spec, _)),) = returned
        kind, dtype, shape = map(writer.name, (np.ndarray, spec.dtype, (*batch, *spec.shape)))
        lines += [
            f"if type(result) is {kind} and result.dtype is {dtype} and result.shape == {shape}:",
            f"    y{index}.__array__()[...] = result",
            "    return",
        ]
    return writer.function(targets, *lines, f"{writer.name(store)}(result, {', '.join(targets)})")


def _free(copies: Sequence[np.ndarray], error: Exception) -> None:
    """Give up the memory of `copies`, unless the exception could hold a view of one."""
    if all(np.isscalar(argument) for argument in error.args):
        for copy in copies:
            copy.resize(0, refcheck=False)


def _copy(writer: Writer, plan: Plan, operand: int) -> str:
    """The expression for user code's own copy of an operand."""
    dtype = plan.operands[operand].spec.dtype
    wanted = on_host(dtype, plan.convention.host_dtype)
    method = "copy()" if wanted == dtype else f"astype({writer.name(wanted)}, 'C')"
    return f"x{operand}.__array__().{method}"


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
