"""Batches of tensors: each has the same number of leading axes, of size 1 where it is shared."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from jaxops.torch import _ambient as ambient
from jaxops.torch._target import Tensors
from jaxops.torch._tensors import is_inexact
from jaxops.torch._watch import OnFunction

Shape = tuple[int, ...]
Function = Callable[[Tensors], Tensors]


class UnbatchableError(Exception):
    """One batched call would not give what a loop gives."""


def batch_of(arrays: Sequence[Any], rank: int) -> Shape:
    return np.broadcast_shapes(*{tuple(x.shape[:rank]) for x in arrays}) if rank else ()


def expanded(tensor: torch.Tensor, batch: Shape) -> torch.Tensor:
    """A view of `tensor` whose first axes are `batch`."""
    shape = (*batch, *tensor.shape[len(batch) :])
    return tensor if tensor.shape == shape else tensor.expand(shape)


def indices(batch: Shape) -> Iterator[Shape]:
    return itertools.product(*map(range, batch))


def element(tensor: torch.Tensor, index: Shape) -> torch.Tensor:
    return tensor[tuple(0 if tensor.shape[axis] == 1 else i for axis, i in enumerate(index))]


class Totals:
    """Gathers the elements of a loop. Where a result's axis has size 1, they are summed."""

    def __init__(self, shapes: Sequence[Shape], batch: Shape) -> None:
        self._shapes, self._batch = shapes, batch
        self._totals: list[torch.Tensor] = []

    def add(self, index: Shape, parts: Tensors) -> None:
        if not self._totals:
            self._totals = list(map(self._zeros, self._shapes, parts))
        for total, part in zip(self._totals, parts, strict=True):
            if total.shape[: len(index)] == self._batch:
                element(total, index).copy_(part.detach())
            else:
                element(total, index).add_(part.detach())

    def _zeros(self, shape: Shape, part: torch.Tensor) -> torch.Tensor:
        is_sum = is_inexact(part) and shape[: len(self._batch)] != self._batch
        dtype = torch.promote_types(part.dtype, torch.float32) if is_sum else part.dtype
        return torch.zeros(shape, dtype=dtype)

    def tensors(self) -> list[torch.Tensor]:
        return self._totals or [torch.zeros(shape, dtype=torch.bool) for shape in self._shapes]


def vmapped(fn: Function, tensors: Tensors, rank: int) -> Tensors:
    """`fn` of every element, in one call. An axis that all the tensors share stays of size 1."""
    # A checkpoint would run again in the backward pass, outside this vmap.
    no_checkpoint = torch.autograd.graph.disable_saved_tensors_hooks("cannot batch a checkpoint")
    with no_checkpoint, ambient.no_vmap_warning:
        return _vmapped(fn, tensors, rank)


def _vmapped(fn: Function, tensors: Tensors, rank: int) -> Tensors:
    if not rank:
        return fn(tensors)
    mapped = [i for i, tensor in enumerate(tensors) if len(tensor) != 1]
    inner = [tensor.squeeze(0) for tensor in tensors]

    def body(*rows: torch.Tensor) -> Tensors:
        for i, row in zip(mapped, rows, strict=True):
            inner[i] = row
        return list(_vmapped(fn, inner, rank - 1))

    if not mapped:
        return [output.unsqueeze(0) for output in body()]
    return torch.func.vmap(body)(*[tensors[i] for i in mapped])


def refusing_requires_grad() -> OnFunction:
    """A batched tensor always denies that it requires a gradient, so hooks would skip it."""

    def observe(func: Any, args: Any, kwargs: Any) -> None:
        is_read = func == torch.Tensor.requires_grad.__get__
        if is_read and torch._C._functorch.is_batchedtensor(args[0]):
            raise UnbatchableError("the code reads `requires_grad`")

    return OnFunction(observe)


def is_stack_of_matrices(tensor: torch.Tensor, rank: int) -> bool:
    return tensor.ndim == rank + 2 and tensor.shape[:rank].numel() > 1


class RowMajorGradients(TorchFunctionMode):
    """Computes a linear layer with a batch of weights as `(W @ x.T).T`.

    From `x @ W.T`, each weight's gradient comes out transposed in memory, and copying that to JAX
    strides through all of it. This transposes the activations instead, where they are the smaller.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.nn.functional.linear or kwargs or not _has_fewer_rows(*args):
            return func(*args, **kwargs or {})
        return _linear(*args)


def _linear(x: torch.Tensor, weight: torch.Tensor, bias: Any = None) -> torch.Tensor:
    y = (weight @ x.reshape(-1, x.shape[-1]).T).T.contiguous()
    y = y.reshape(*x.shape[:-1], len(weight))
    return y if bias is None else y + bias


def _has_fewer_rows(x: torch.Tensor, weight: torch.Tensor, *_: Any) -> bool:
    return (
        torch._C._functorch.is_batchedtensor(weight)
        and weight.ndim == 2
        and x.layout is torch.strided
        and 0 < x.numel() < weight.shape[1] ** 2
        and not torch.is_autocast_enabled("cpu")  # It would not cast the bias.
    )
