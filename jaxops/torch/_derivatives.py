"""The derivatives of a kernel, which are kernels too, and so have derivatives of their own."""

from collections.abc import Sequence

import jax
import numpy as np
import torch

from jaxops._core.linear import replaced
from jaxops.torch._autograd import as_source, is_connected, pull, push, push_by_pulling
from jaxops.torch._batching import Shape, batch_of, expanded
from jaxops.torch._kernel import Kernel, Result
from jaxops.torch._target import Tensors
from jaxops.torch._tensors import TORCH_DTYPES


class Pullback(Kernel):
    """From a kernel's inputs and then its cotangents, the gradients of the `wanted` inputs."""

    def __init__(
        self, inner: Kernel, wanted: Sequence[int], summed: Sequence[tuple[bool, ...]]
    ) -> None:
        self._inner, self._wanted, self.code = inner, wanted, inner.code
        outputs = [inner.results[i] for i in inner.smooth]
        self.inputs = [*inner.inputs, *(jax.ShapeDtypeStruct(y.shape, y.dtype) for y in outputs)]
        self.results = [
            Result(inner.inputs[i].shape, np.dtype(inner.inputs[i].dtype), flags)
            for i, flags in zip(wanted, summed, strict=True)
        ]

    def __call__(self, tensors: Tensors, batch: Shape) -> Tensors:
        inner, count = self._inner, len(self._inner.inputs)
        with torch.enable_grad():
            sources = [
                as_source(expanded(tensors[i], result.batch(batch)))
                for i, result in zip(self._wanted, self.results, strict=True)
            ]
            primals = replaced(tensors[:count], self._wanted, sources)
            outputs = _smooth(inner, primals, batch)
            if not is_connected(outputs):
                inner.check_differentiable(primals, batch, inner.smooth)
            # Only a cotangent that requires a gradient makes once_differentiable leave its mark.
            cotangents = [
                as_source(expanded(cotangent, y.shape[: len(batch)]).to(y.dtype))
                for cotangent, y in zip(tensors[count:], outputs, strict=True)
            ]
            with self.code.backward_scope(primals, batch):
                return pull(outputs, sources, cotangents, create_graph=True)


class Pushforward(Kernel):
    """From a kernel's inputs and then the tangents of the `wanted` ones, its results' tangents."""

    def __init__(self, inner: Kernel, wanted: Sequence[int]) -> None:
        self._inner, self._wanted, self.code = inner, wanted, inner.code
        self.inputs = [*inner.inputs, *(inner.inputs[i] for i in wanted)]
        self.results = [inner.results[i] for i in inner.smooth]

    def __call__(self, tensors: Tensors, batch: Shape) -> Tensors:
        inner, count = self._inner, len(self._inner.inputs)
        points, tangents = [], []
        for i, tangent in zip(self._wanted, tensors[count:], strict=True):
            both = batch_of([tensors[i], tangent], len(batch))
            points.append(expanded(tensors[i], both).contiguous())
            tangents.append(expanded(tangent, both).to(tensors[i].dtype).contiguous())

        def at(points: Tensors) -> list[torch.Tensor]:
            return replaced(tensors[:count], self._wanted, points)

        with torch.enable_grad():
            try:
                moved = push(lambda duals: _smooth(inner, at(duals), batch), points, tangents)
            except RuntimeError:  # An operator has no forward mode, or that mode is in use.
                sources = list(map(as_source, points))
                outputs = _smooth(inner, at(sources), batch)
                with self.code.backward_scope(at(sources), batch):
                    return push_by_pulling(outputs, sources, tangents)
        if all(tangent is None for tangent in moved):
            inner.check_differentiable(tensors[:count], batch, inner.smooth)
        return [
            _zeros(result, batch) if tangent is None else tangent
            for result, tangent in zip(self.results, moved, strict=True)
        ]


def _smooth(kernel: Kernel, tensors: Tensors, batch: Shape) -> list[torch.Tensor]:
    outputs = kernel(tensors, batch)
    return [outputs[i] for i in kernel.smooth]


def _zeros(result: Result, batch: Shape) -> torch.Tensor:
    return torch.zeros((*result.batch(batch), *result.shape), dtype=TORCH_DTYPES[result.dtype])
