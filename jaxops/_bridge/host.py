"""Running a call on the host. Every transport hands its arrays to this one piece of logic.

All that shapes and options decide is settled when a runner is built, not each time it runs.
"""

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import GeneratorType
from typing import Any

import jax
import numpy as np

from jaxops._bridge import lending, numeric, saved
from jaxops._bridge.call import Call, Slot
from jaxops._bridge.invoke import invoker, reader, returned_tree
from jaxops._bridge.results import Expected
from jaxops._bridge.signature import Shape

Runner = Callable[..., None]
"""Takes the operands, which it only reads, and then the results, which it fills."""


def runner(call: Call, operand_shapes: Sequence[Shape]) -> Runner:
    batch = _Batch(call, operand_shapes)
    if batch.is_plain:
        return call.op.turns.guard(call.rule.kind, batch.element.plain_runner())
    run = lending.lend(call, batch.run) if call.op.options.zero_copy else batch.run
    return run if call.op.turns.side_by_side else call.op.turns.guard(call.rule.kind, run)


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
        options = call.op.options
        self.owners = [_owner(call, spec.dtype) for spec in call.operands[: len(call.passed)]]
        self.writes = options.zero_copy and not call.rule.numeric
        if call.rule.numeric:
            self.invoke = numeric.differences(call, _Element(_forward(call), seen).evaluate)
        elif self.writes:
            self.invoke = lending.writing(call, seen, invoker(call, seen))
        else:
            self.invoke = invoker(call, seen)
        self.store = self._storer()

    def _storer(self) -> Callable[..., None]:
        """A function that checks what user code returned, and puts it in the given arrays."""
        call, read = self._call, reader(self._call)
        summed = call.summed or [()] * len(call.kept)
        puts = [self._putter(leaf, flags) for leaf, flags in zip(call.kept, summed, strict=True)]

        def store(result: Any, *targets: np.ndarray) -> None:
            leaves = read(result)
            for leaf, put, target in zip(call.kept, puts, targets, strict=True):
                put(leaves[leaf], target)

        if len(call.returned) > 1 or any(summed[0]) or not _is_bare(call):
            return store
        shape, dtype = (*self._seen, *call.results[0].shape), call.results[0].dtype

        def store_one(result: Any, target: np.ndarray) -> None:
            if type(result) is np.ndarray and result.dtype is dtype and result.shape == shape:
                target[...] = result
            else:
                store(result, target)

        return store_one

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

    def plain_runner(self) -> Runner:
        """The whole of a call with no loop, ticket or loan: the commonest, so the shortest."""
        invoke, store, owners = self.invoke, self.store, self.owners
        count = len(owners)

        def run(*arrays: np.ndarray) -> None:
            store(invoke(*map(operator.call, owners, arrays)), *arrays[count:])

        def run_with_ctx(*arrays: np.ndarray) -> None:
            store(invoke(*map(operator.call, owners, arrays), saved.Context()), *arrays[count:])

        return run_with_ctx if "ctx" in self._call.rule.provided else run

    def evaluate(self, inputs: Sequence[np.ndarray], ctx: Any = None) -> list[np.ndarray]:
        """Run a forward element into new arrays of the host's precision."""
        on_host = self._call.op.options.on_host
        outputs = [np.empty((*self._seen, *s.shape), on_host(s.dtype)) for s in self._call.results]
        extras = [ctx or saved.Context()] if "ctx" in self._call.rule.provided else []
        extras += [outputs] if self.writes else []
        self.store(self.invoke(*map(operator.call, self.owners, inputs), *extras), *outputs)
        return outputs


class _Batch:
    """A call's loop over its batch, with the saved state that goes in and out."""

    def __init__(self, call: Call, shapes: Sequence[Shape]) -> None:
        self._call = call
        batch = call.batch_shape(shapes)
        self._loop_axes = [axis for axis, loop in enumerate(call.looped) if loop]
        self._loop = tuple(batch[axis] for axis in self._loop_axes)
        self._seen = self._without_loop(batch)
        self._is_empty = 0 in batch
        self._map = call.op.turns.mapper(call.rule.kind)
        self.element = _Element(call, self._seen)
        self._summed = [any(flags) for flags in call.summed]
        self.is_plain = not (
            self._loop
            or self._is_empty
            or call.takes_ticket
            or call.op.options.zero_copy
            or any(self._summed)
            or call.gives_ticket
            or call.reads_ctx
        )
        if call.gives_ticket or call.reads_ctx:
            places = {slot: place for place, slot in enumerate(call.slots)}
            self._inputs = [places[Slot("input", i)] for i in range(len(call.layout.inputs))]
            self._input_shapes = tuple(self._without_loop(shapes[i]) for i in self._inputs)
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

    def run(self, *arrays: np.ndarray) -> None:
        call, element = self._call, self.element
        operands, results = arrays[: len(call.operands)], arrays[len(call.operands) :]
        if self._is_empty:
            for result in results:
                result[...] = 0
            return
        targets = list(results[: len(call.kept)])
        for i in itertools.compress(itertools.count(), self._summed):
            targets[i] = np.zeros(
                targets[i].shape, complex if targets[i].dtype.kind == "c" else float
            )

        found = call.op.store.take(operands[-1]) if call.takes_ticket else {}
        columns: list[Iterable[Any]] = list(map(map, element.owners, map(self._rows, operands)))
        contexts: list[saved.Context] = []
        if call.reads_ctx:
            columns.append(self._recall(operands, found))
        elif call.gives_ticket:
            contexts = [saved.Context() for _ in range(math.prod(self._loop))]
            columns.append(contexts)
        elif "ctx" in call.rule.provided:
            columns.append(saved.Context() for _ in range(math.prod(self._loop)))
        if element.writes:
            columns.append(zip(*map(self._rows, targets), strict=True))

        returned = self._map(element.invoke, *columns) if columns else iter([element.invoke()])
        try:
            for _ in map(element.store, returned, *map(self._rows, targets)):
                pass
        finally:
            if isinstance(returned, GeneratorType):
                returned.close()  # Waits for the elements that a pool is still running.

        for i in itertools.compress(itertools.count(), self._summed):
            results[i][...] = targets[i]
        if call.gives_ticket:
            # Objects hide their size, so the inputs' stands in for it.
            nbytes = max(sum(map(saved.freeze, contexts)), sum([x.nbytes for x in operands]))
            call.op.store.put(saved.Saved(contexts, self._input_shapes, nbytes), results[-1])

    def _recall(self, operands: Sequence[np.ndarray], found: Any) -> list[Any]:
        """Each element's `ctx`. Where one is gone, forward runs again, once for equal inputs."""
        contexts: list[Any] = [None] * math.prod(self._loop)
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

    def _remake(self, inputs: Sequence[np.ndarray]) -> saved.Context:
        ctx = saved.Context()
        self._forward.evaluate(inputs, ctx)
        saved.freeze(ctx)
        return ctx


def _forward(call: Call) -> Call:
    wanted = call.wanted if call.reads_ctx else ()
    return Call(call.op, call.op.forward, call.layout, call.statics, call.looped, wanted)


def _is_bare(call: Call) -> bool:
    return jax.tree_util.treedef_is_leaf(returned_tree(call))


def _owner(call: Call, dtype: np.dtype) -> Callable[[np.ndarray], np.ndarray]:
    """How an operand becomes user code's own array, or its loan."""
    if call.op.options.zero_copy and not call.rule.numeric:
        return _read_only_view
    host = call.op.options.on_host(dtype)
    return np.ndarray.copy if host == dtype else lambda array: array.astype(host, "C")


def _read_only_view(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.setflags(write=False)
    return view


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
