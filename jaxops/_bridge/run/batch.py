"""The loop over a batch."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxops._bridge.plan import HANDLE, TAG, Plan, Shape
from jaxops._bridge.run.executors import Executor
from jaxops._bridge.run.kernel import Kernel
from jaxops._bridge.run.store import Store
from jaxops._bridge.run.user_code import Step, as_array
from jaxops._bridge.statics import Statics

BATCH_INDEX = "_jaxops_batch_index"
"""The attribute of an exception that says which element raised it, until `explain` words that."""


class Loop:
    """The batch axes that the host loops over, for operands of some shapes."""

    def __init__(self, plan: Plan, operand_shapes: Sequence[Shape]) -> None:
        batch = plan.batch_shape(operand_shapes)
        self._axes = [axis for axis, loops in enumerate(plan.looped) if loops]
        self.shape = tuple(batch[axis] for axis in self._axes)
        self.count = math.prod(self.shape)
        self.visible = self.element_shape(batch)
        """The batch axes that user code sees."""

    def element_shape(self, shape: Shape) -> Shape:
        return tuple(size for axis, size in enumerate(shape) if axis not in self._axes)

    def index(self, element: int) -> dict[int, int]:
        """An element's place along each axis of the loop."""
        places = np.unravel_index(min(element, self.count - 1), self.shape)
        return dict(zip(self._axes, map(int, places), strict=True))

    def rows(self, array: np.ndarray) -> Iterable[np.ndarray]:
        """A view of `array` for each element."""
        if not self.shape:
            return (array,)
        if self.visible:
            array = np.moveaxis(array, self._axes, range(len(self.shape)))
        return _rows(array, self.shape)


def batch_step(
    plan: Plan, shapes: Sequence[Shape], executor: Executor, store: Store, statics: Statics | None
) -> Step:
    """The step that runs every element of a batch."""
    if 0 in plan.batch_shape(shapes):
        return lambda statics, _, *buffers: _zero(buffers[len(plan.operands) :])
    loop = Loop(plan, shapes)
    kernel = Kernel(plan, loop.visible)
    is_single = not loop.shape and executor.runs_in_place
    step = kernel.step if is_single else _looping(plan, loop, executor.mapper(kernel, statics))
    if any(any(y.summed) for y in plan.results):
        step = _summing(plan, step)
    if plan.result_index(HANDLE) is None and plan.operand_index(HANDLE) is None:
        return step
    return _with_store(plan, shapes, loop, store, step, is_single)


def _zero(results: Iterable[Any]) -> None:
    for result in results:
        result.__array__()[...] = 0


def _looping(plan: Plan, loop: Loop, run_rows: Any) -> Step:
    """The step that takes and returns a list of states, one for each element."""
    # No kernel looks at these, so they need no view for each element.
    are_read = [x.slot not in (HANDLE, TAG) for x in plan.arrays]

    def step(statics: Statics, states: list[Any] | None, *buffers: Any) -> list[Any]:
        columns = [
            loop.rows(array) if is_read else itertools.repeat(next(iter(loop.rows(array))))
            for array, is_read in zip(map(as_array, buffers), are_read, strict=True)
        ]
        leading = itertools.repeat(statics, loop.count), states or itertools.repeat(None)
        rows = zip(*leading, *columns, strict=False)
        done: list[Any] = []
        try:
            run_rows(statics, rows, loop.count, done.append)
        except Exception as error:
            vars(error)[BATCH_INDEX] = loop.index(len(done))
            raise
        return done

    return step


def _summing(plan: Plan, step: Step) -> Step:
    """`step`, with each result that is a sum added up in double precision."""
    sums = [len(plan.operands) + i for i, y in enumerate(plan.results) if any(y.summed)]

    def add_up(statics: Statics, states: Any, *buffers: Any) -> Any:
        arrays = list(map(as_array, buffers))
        for i in sums:
            arrays[i] = np.zeros(arrays[i].shape, complex if arrays[i].dtype.kind == "c" else float)
        states = step(statics, states, *arrays)
        for i in sums:
            buffers[i].__array__()[...] = arrays[i]
        return states

    return add_up


def _with_store(
    plan: Plan, shapes: Sequence[Shape], loop: Loop, store: Store, step: Step, is_single: bool
) -> Step:
    """`step`, with the states that a handle among its operands names, or one among its results."""
    taken, given = plan.operand_index(HANDLE), plan.result_index(HANDLE)
    inputs = {
        x.slot: s for x, s in zip(plan.operands, shapes, strict=True) if x.slot.role == "input"
    }
    input_shapes = hash(tuple(loop.element_shape(inputs[slot]) for slot in sorted(inputs)))

    def restoring(statics: Statics, _: None, *buffers: Any) -> None:
        handles = buffers[taken].__array__()  # type: ignore[index]
        signature = input_shapes, statics.digest
        states, entries = store.take_whole(handles, signature, loop.count), ()
        if states is None:
            states, entries = store.take(loop.rows(handles), signature)
        step(statics, states[0] if is_single else states, *buffers)
        if entries:
            store.put_back(entries)

    def saving(statics: Statics, _: None, *buffers: Any) -> None:
        if taken is not None:
            store.release(buffers[taken].__array__())
        states = step(statics, None, *buffers)
        if given is not None:
            handles = buffers[len(plan.operands) + given].__array__()
            signature = input_shapes, statics.digest
            store.put([states] if is_single else states, signature, plan.keeps_state, handles)

    return restoring if plan.reads_ctx else saving


def _rows(array: np.ndarray, loop: Shape) -> Iterator[np.ndarray]:
    """Views of `array` for each index of the leading axes `loop`, to which it broadcasts."""
    rows: Iterator[np.ndarray]
    if len(array) != loop[0]:
        rows = itertools.repeat(array[0, ...], loop[0])
    elif array.ndim > 1:
        rows = iter(array)
    else:  # Iteration would give NumPy scalars.
        rows = (array[i, ...] for i in range(loop[0]))
    if len(loop) == 1:
        return rows
    return itertools.chain.from_iterable(_rows(row, loop[1:]) for row in rows)
