"""A kernel's forward, backward and tangent passes on the host: one batched call, or else a loop."""

import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from jaxops._core.linear import replaced
from jaxops._extension import PrivateState
from jaxops.torch import _ambient as ambient
from jaxops.torch._autograd import is_connected, pull
from jaxops.torch._batching import Shape, Totals, batch_of, element, expanded, indices
from jaxops.torch._derivatives import Pushforward
from jaxops.torch._failures import marking
from jaxops.torch._kernel import Kernel
from jaxops.torch._target import Tensors
from jaxops.torch._tensors import to_array, to_tensor

_logger = logging.getLogger("jaxops")


class _Run(NamedTuple):
    """The autograd graph of one call of a kernel."""

    inputs: Tensors
    outputs: Tensors
    batch: Shape


@dataclasses.dataclass(slots=True)
class _Graph(PrivateState):
    """What a forward pass leaves for any number of backward passes."""

    inputs: Tensors
    batch: Shape
    whole: _Run | None = None
    elements: list[_Run] = dataclasses.field(default_factory=list)


class Passes:
    """The three functions that a custom op calls for one kernel.

    Args:
        rank: How many batch axes the op's inputs have of their own. The bridge may put more in
            front, and along those it wants a gradient for each element, even of a shared input.
    """

    def __init__(self, kernel: Kernel, rank: int, thread_safe: bool, nan_on: Any = None) -> None:
        self._kernel, self._rank, self._nan_on = kernel, rank, nan_on
        self._overlaps = thread_safe and not kernel.code.findings.draws
        self._looped: set[Any] = set()
        """The calls that PyTorch could not batch."""
        self._pushforwards: dict[tuple[int, ...], Passes] = {}

    def forward(self, *arrays: np.ndarray, ctx: Any, needs_grad: Any) -> list[np.ndarray]:
        recorded = _positions(needs_grad)
        with self._scope(), self._attention(), ambient.default_modes(grad=bool(recorded)):
            ctx.graph, outputs = self._run(self._tensors(arrays), recorded)
            return list(map(to_array, outputs))

    def backward(self, grad: Any, ctx: Any, needs_grad: Any) -> tuple[np.ndarray | None, ...]:
        graph, wanted = ctx.graph, _positions(needs_grad)
        cotangents = [to_tensor(grad[i]) for i in self._kernel.smooth]
        with self._scope(), self._attention(), ambient.default_modes(grad=True):
            gradients = map(to_array, self._pull(graph, wanted, cotangents))
            return tuple(replaced([None] * len(needs_grad), wanted, list(gradients)))

    def tangent(self, tangents: Any, *arrays: np.ndarray, needs_grad: Any) -> list[Any]:
        wanted = tuple(_positions(needs_grad))
        if wanted not in self._pushforwards:
            self._pushforwards[wanted] = Passes(Pushforward(self._kernel, wanted), 0, False)
        tensors = self._tensors([*arrays, *[tangents[i] for i in wanted]])
        with (
            self._scope(),
            ambient.lock,
            ambient.no_flash_attention,
            ambient.default_modes(grad=False),
        ):
            _, moved = self._pushforwards[wanted]._run(tensors, [])
        nothing = [None] * len(self._kernel.results)
        return replaced(nothing, self._kernel.smooth, list(map(to_array, moved)))

    def _scope(self) -> contextlib.AbstractContextManager[Any]:
        turn = contextlib.nullcontext() if self._overlaps else ambient.lock
        return marking(self._nan_on, turn) if self._nan_on else turn

    def _attention(self) -> contextlib.AbstractContextManager[Any]:
        is_derivative = self._kernel is not self._kernel.code
        return ambient.no_flash_attention if is_derivative else contextlib.nullcontext()

    def _tensors(self, arrays: Sequence[np.ndarray]) -> list[torch.Tensor]:
        arrays = list(arrays)
        for i, dtype in self._kernel.code.casts:
            arrays[i] = arrays[i].astype(dtype)
        return list(map(to_tensor, arrays))

    def _run(self, tensors: list[torch.Tensor], recorded: list[int]) -> tuple[_Graph, Tensors]:
        rank = tensors[0].ndim - len(self._kernel.inputs[0].shape) if tensors else 0
        graph = _Graph(tensors, batch_of(tensors, rank))
        if not rank:
            graph.whole = self._record(tensors, (), recorded)
            return graph, graph.whole.outputs
        for i in recorded:
            tensors[i] = expanded(tensors[i], graph.batch[: rank - self._rank])
        call, reason = _description(tensors, recorded), None
        if call not in self._looped and 0 not in graph.batch:
            try:
                graph.whole = self._record(tensors, graph.batch, recorded)
                return graph, graph.whole.outputs
            except Exception as error:  # If the fault is the code's own, the loop raises it.
                reason = repr(error)
        outputs = self._loop(graph, recorded)
        if reason is not None:
            _logger.debug("'%s' loops over its batch: %s", self._kernel.code.target.name, reason)
            self._looped.add(call)
        return graph, outputs

    def _record(self, tensors: Tensors, batch: Shape, recorded: list[int]) -> _Run:
        inputs = list(tensors)
        for i in recorded:
            inputs[i] = (inputs[i].detach() if batch else inputs[i]).requires_grad_()
        return _Run(inputs, self._kernel(inputs, batch), batch)

    def _loop(self, graph: _Graph, recorded: list[int]) -> Tensors:
        shapes = [(*result.batch(graph.batch), *result.shape) for result in self._kernel.results]
        totals = Totals(shapes, graph.batch)
        for index in indices(graph.batch):
            run = self._record([element(x, index) for x in graph.inputs], (), recorded)
            totals.add(index, run.outputs)
            if recorded:
                graph.elements.append(run)
        return totals.tensors()

    def _pull(self, graph: _Graph, wanted: list[int], cotangents: Tensors) -> Tensors:
        if graph.whole is not None:
            try:
                return self._pull_one(graph.whole, wanted, cotangents)
            except RuntimeError:  # PyTorch may batch a forward pass, and not its backward.
                if not graph.batch:
                    raise
            graph = _Graph(graph.inputs, graph.batch)
            self._loop(graph, wanted)
            self._looped.add(_description(graph.inputs, wanted))
        totals = Totals([graph.inputs[i].shape for i in wanted], graph.batch)
        for index, run in zip(indices(graph.batch), graph.elements, strict=True):
            totals.add(index, self._pull_one(run, wanted, [element(c, index) for c in cotangents]))
        return totals.tensors()

    def _pull_one(self, run: _Run, wanted: list[int], cotangents: Tensors) -> Tensors:
        kernel, rank = self._kernel, len(run.batch)
        outputs = [run.outputs[i] for i in kernel.smooth]
        if not all(output.requires_grad for output in outputs):
            self._check_cut_off(run, cotangents)
        if rank:
            pairs = zip(cotangents, outputs, strict=True)
            cotangents = [expanded(cotangent, y.shape[:rank]) for cotangent, y in pairs]
        with kernel.code.backward_scope(run.inputs, run.batch):
            return pull(outputs, [run.inputs[i] for i in wanted], cotangents)

    def _check_cut_off(self, run: _Run, cotangents: Tensors) -> None:
        """Refuse a gradient that starts only from outputs which autograd did not record."""
        kernel = self._kernel
        for used in (kernel.smooth, *kernel.usages):
            if not is_connected([run.outputs[i] for i in used]):
                nonzero = {i for i, c in zip(kernel.smooth, cotangents, strict=True) if c.any()}
                if nonzero and nonzero.issubset(used):
                    kernel.check_differentiable(run.inputs, run.batch, used)


def _positions(flags: Sequence[bool]) -> list[int]:
    return list(itertools.compress(itertools.count(), flags))


def _description(tensors: Tensors, recorded: list[int]) -> Any:
    return *[tensor.shape for tensor in tensors], *recorded
