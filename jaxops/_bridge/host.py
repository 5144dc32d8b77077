"""Running a call on the host. Every transport hands its arrays to this one piece of logic.

All that shapes and options decide is settled when a runner is built, not each time it runs.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxops._bridge import lending, numeric, saved
from jaxops._bridge.call import Call, Slot
from jaxops._bridge.invoke import invoker, reader, returned_tree
from jaxops._bridge.results import Expected
from jaxops._bridge.signature import Shape
from jaxops._core.linear import replaced

Runner = Callable[..., None]
"""Takes the operands, which it only reads, and then the results, which it fills.

Each is a NumPy array, or a buffer whose `__array__()` is a view of it.
"""


def runner(call: Call, operand_shapes: Sequence[Shape]) -> Runner:
    batch, turns = _Batch(call, operand_shapes), call.op.turns
    if batch.is_one_step:
        return turns.guard(call.rule.kind, batch.element.step)
    run = lending.lend(call, batch.run) if call.op.options.zero_copy else batch.run
    return run if turns.side_by_side else turns.guard(call.rule.kind, run)


def explain(call: Call, error: BaseException) -> None:
    """Add to an exception from user code where it happened."""
    if isinstance(error, jax.errors.UnexpectedTracerError | jax.errors.JAXTypeError):
        error.add_note(
            "If the op closes over a value that JAX is tracing, pass it as a positional argument."
        )
    if call.where not in str(error):
        error.add_note(f"Raised in {call.where}.")


class _Element:
    """One call of user code, which sees the batch axes `seen`."""

    def __init__(self, call: Call, seen: Shape) -> None:
        self._call, self._seen = call, seen
        self.writes = call.op.options.zero_copy and not call.rule.numeric
        if call.rule.numeric:
            invoke = numeric.differences(call, _Element(_forward(call), seen).evaluate)
        elif self.writes:
            invoke = lending.writing(call, seen, invoker(call, seen))
        else:
            invoke = invoker(call, seen, functools.partial(_own_copy, call))
        self.step = self._stepper(invoke)
        """Takes the operands, then `ctx` if user code does, then the arrays for its results."""

    def _stepper(self, invoke: Callable[..., Any]) -> Runner:
        call, read = self._call, reader(self._call)
        summed = call.summed or [()] * len(call.kept)
        puts = [self._putter(leaf, flags) for leaf, flags in zip(call.kept, summed, strict=True)]
        first_target = len(call.passed) + ("ctx" in call.rule.provided)

        def store(result: Any, arrays: Sequence[Any]) -> None:
            leaves = read(result)
            for leaf, put, target in zip(call.kept, puts, arrays[first_target:], strict=True):
                put(leaves[leaf], target.__array__())

        if self.writes and not any(call.adds):
            return invoke
        if len(call.returned) > 1 or any(call.adds) or not _is_bare(call):
            return lambda *arrays: store(invoke(*arrays), arrays)
        shape, dtype, ndarray = (
            (*self._seen, *call.results[0].shape),
            call.results[0].dtype,
            np.ndarray,
        )

        def step_to_one_result(*arrays: Any) -> None:
            result = invoke(*arrays)
            if type(result) is ndarray and result.dtype is dtype and result.shape == shape:
                arrays[-1].__array__()[...] = result
            else:
                store(result, arrays)

        return step_to_one_result

    def _putter(self, leaf: int, summed: Sequence[bool]) -> Callable[[Any, np.ndarray], None]:
        expected = Expected(self._call, self._call.returned[leaf], self._seen)
        shape, dtype = expected.shape, expected.dtype
        seen = [flag for flag, loop in zip(summed, self._call.looped, strict=False) if not loop]
        axes = tuple(axis for axis, flag in enumerate(seen) if flag)
        adds = any(summed)

        def put(value: Any, target: np.ndarray) -> None:
            if type(value) is not np.ndarray or value.dtype is not dtype or value.shape != shape:
                value = expected.on_host(value)
            if not adds:
                target[...] = value
            else:
                target += value.sum(axes, target.dtype, keepdims=True) if axes else value

        return put

    def evaluate(self, inputs: Sequence[np.ndarray], ctx: Any = None) -> list[np.ndarray]:
        """Run a forward element into new arrays of the host's precision."""
        on_host = self._call.op.options.on_host
        outputs = [np.empty((*self._seen, *s.shape), on_host(s.dtype)) for s in self._call.results]
        contexts = [ctx or saved.Context()] if "ctx" in self._call.rule.provided else []
        self.step(*map(lending.read_only, inputs), *contexts, *outputs)
        return outputs


class _Batch:
    """A call's loop over its batch, with the saved state that goes in and out."""

    def __init__(self, call: Call, shapes: Sequence[Shape]) -> None:
        self._call = call
        batch = call.batch_shape(shapes)
        self._loop_axes = [axis for axis, loop in enumerate(call.looped) if loop]
        self._loop = tuple(batch[axis] for axis in self._loop_axes)
        self._count = math.prod(self._loop)
        self._seen = self._without_loop(batch)
        self._is_empty = 0 in batch
        self._map = call.op.turns.mapper(call.rule.kind)
        self.element = _Element(call, self._seen)
        self._sums = [i for i, adds in enumerate(call.adds) if adds]
        self._has_ctx = "ctx" in call.rule.provided
        self.is_one_step = not (
            self._loop
            or self._is_empty
            or self._sums
            or self._has_ctx
            or call.takes_ticket
            or call.op.options.zero_copy
        )
        if call.gives_ticket or call.reads_ctx:
            places = {slot: place for place, slot in enumerate(call.slots)}
            self._inputs = [places[Slot("input", i)] for i in range(len(call.layout.inputs))]
            self._input_shapes = tuple(self._without_loop(shapes[i]) for i in self._inputs)
            sizes = zip(shapes, call.operands, strict=True)
            self._input_bytes = sum(math.prod(shape) * x.dtype.itemsize for shape, x in sizes)
        if call.reads_ctx:
            self._forward = _Element(_forward(call), self._seen)

    def _without_loop(self, shape: Shape) -> Shape:
        return tuple(size for axis, size in enumerate(shape) if axis not in self._loop_axes)

    def _rows(self, array: np.ndarray) -> Iterable[np.ndarray]:
        if not self._loop:
            return (array,)
        if self._seen:
            array = np.moveaxis(array, self._loop_axes, range(len(self._loop)))
        return _rows(array, self._loop)

    def run(self, *buffers: Any) -> None:
        call, arrays = self._call, [buffer.__array__() for buffer in buffers]
        operands, results = arrays[: len(call.operands)], arrays[len(call.operands) :]
        if self._is_empty:
            for result in results:
                result[...] = 0
            return
        passed, targets = operands[: len(call.passed)], results[: len(call.kept)]
        for i in self._sums:
            targets[i] = np.zeros_like(
                targets[i], complex if targets[i].dtype.kind == "c" else float
            )

        found = call.op.store.take(operands[-1]) if call.takes_ticket else {}
        contexts: Any = ()
        if call.reads_ctx:
            contexts = self._recall(operands, found)
            if self._loop and len(set(contexts)) < self._count:  # As for a Jacobian's rows.
                contexts = map(saved.duplicate, contexts)
        elif call.gives_ticket:
            contexts = [saved.Context() for _ in range(self._count)]
        elif self._has_ctx:  # Nothing will read them, so each goes as soon as it is used.
            contexts = (saved.Context() for _ in range(self._count))

        if self._loop or call.op.turns.side_by_side:
            columns = [
                *map(self._rows, passed),
                *[contexts] * self._has_ctx,
                *map(self._rows, targets),
            ]
            self._run_rows(zip(*columns, strict=True))
        else:
            self.element.step(*passed, *contexts, *targets)

        for i in self._sums:
            results[i][...] = targets[i]
        if call.gives_ticket:
            # Some objects hide their size, so the inputs' stands in for it.
            nbytes = max(sum(map(saved.freeze, contexts)), self._input_bytes)
            call.op.store.put(saved.Saved(contexts, self._input_shapes, nbytes), results[-1])

    def _run_rows(self, rows: Iterable[Sequence[Any]]) -> None:
        step = self.element.step
        if not self._call.op.turns.side_by_side:
            for row in rows:  # Not `map`, which would take user code's StopIteration for its end.
                step(*row)
            return

        def step_apart(*row: Any) -> list[tuple[np.ndarray, np.ndarray]]:
            """Leave sums to the caller, who adds them in order, for the same bits each run."""
            places = [i - len(self._call.kept) for i in self._sums]
            parts = [np.zeros_like(row[place]) for place in places]
            step(*replaced(row, places, parts))
            return [(row[place], part) for place, part in zip(places, parts, strict=True)]

        with contextlib.closing(self._map(step_apart, rows)) as done:
            for total, part in itertools.chain.from_iterable(done):
                total += part

    def _recall(self, operands: Sequence[np.ndarray], found: Any) -> list[Any]:
        """Each element's `ctx`. Where one is gone, forward runs again, once for equal inputs."""
        contexts: list[Any] = [None] * self._count
        if found:
            tickets = self._rows(operands[-1])
            contexts = [saved.redeem(found, ticket, self._input_shapes) for ticket in tickets]
        if None not in contexts:
            return contexts
        inputs = [operands[i] for i in self._inputs]
        sizes = [max(x.shape[axis] for x in inputs) for axis in self._loop_axes]
        origins = np.broadcast_to(np.arange(math.prod(sizes)).reshape(sizes), self._loop).ravel()
        elements = zip(origins, contexts, zip(*map(self._rows, inputs), strict=True), strict=True)
        missing = {origin: row for origin, ctx, row in elements if ctx is None}
        remade = dict(zip(missing, self._map(self._remake, missing.values()), strict=True))
        return [ctx or remade[origin] for origin, ctx in zip(origins, contexts, strict=True)]

    def _remake(self, *inputs: np.ndarray) -> saved.Context:
        ctx = saved.Context()
        self._forward.evaluate(inputs, ctx)
        saved.freeze(ctx)
        return ctx


def _forward(call: Call) -> Call:
    wanted = call.wanted if call.reads_ctx else ()
    return Call(call.op, call.op.forward, call.layout, call.statics, call.looped, wanted)


def _is_bare(call: Call) -> bool:
    return jax.tree_util.treedef_is_leaf(returned_tree(call))


def _own_copy(call: Call, dtype: np.dtype) -> str:
    """The expression by which an operand becomes user code's own array."""
    is_converted = call.op.options.on_host(dtype) != dtype
    return "{}.__array__()" + (".astype({on_host}, 'C')" if is_converted else ".copy()")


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
