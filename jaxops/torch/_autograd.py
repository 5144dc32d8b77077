"""PyTorch's two modes of differentiation, in JAX's conventions."""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from jaxops.torch import _ambient as ambient
from jaxops.torch._target import Tensors
from jaxops.torch._tensors import is_inexact


def pull(
    outputs: Tensors, sources: Tensors, cotangents: Tensors, *, create_graph: bool = False
) -> list[torch.Tensor]:
    """Reverse mode. The graph is kept, and a source that it does not reach gets zeros."""
    # JAX's cotangents are the conjugates of PyTorch's.
    pairs = [(y, c.conj()) for y, c in zip(outputs, cotangents, strict=True) if y.requires_grad]
    found = [None] * len(sources)
    if pairs:
        ends, seeds = zip(*pairs, strict=True)
        found = torch.autograd.grad(
            ends, sources, seeds, retain_graph=True, create_graph=create_graph, allow_unused=True
        )
    gradients = [
        torch.zeros_like(source) if gradient is None else gradient.to_dense().conj()
        for source, gradient in zip(sources, found, strict=True)
    ]
    # Autograd would skip this node, which leads to no source, and so drop a term in silence.
    if create_graph and any(n.name() == "torch::autograd::Error" for n in graph_of(gradients)):
        raise NotImplementedError(
            "a backward pass in this code is marked once_differentiable, so it gives only first "
            "derivatives in reverse mode. Write that backward with differentiable operators."
        )
    return gradients


def push(
    fn: Callable[[Tensors], Tensors], primals: Tensors, tangents: Tensors
) -> list[torch.Tensor | None]:
    """Forward mode: each output's tangent, or `None` where it has none."""
    with ambient.lock, forward_ad.dual_level():  # There is one dual level for the whole process.
        _load_forward_mode()
        outputs = fn(list(map(forward_ad.make_dual, primals, tangents)))
        moved = [forward_ad.unpack_dual(y).tangent for y in outputs]
        # A tangent that autograd knows to be zero has no memory until it is cloned.
        return [None if tangent is None else tangent.clone() for tangent in moved]


def push_by_pulling(outputs: Tensors, sources: Tensors, tangents: Tensors) -> list[torch.Tensor]:
    """Forward mode as the transpose of the backward pass, for operators that have only that."""
    generator = torch.Generator().manual_seed(0)
    probes = [torch.randn(y.shape, generator=generator).to(y).requires_grad_() for y in outputs]
    gradients = pull(outputs, sources, probes, create_graph=True)
    moved = pull(gradients, probes, tangents, create_graph=True)
    # A backward pass that leaves PyTorch cannot be transposed. These two products then differ.
    (left, left_size), (right, right_size) = _dot(gradients, tangents), _dot(probes, moved)
    precision = max(torch.finfo(y.dtype).eps for y in (*outputs, *sources)) ** 0.5
    if abs(left - right) > precision * (left_size + right_size):
        raise NotImplementedError(
            "this code has no forward mode in PyTorch, and autograd cannot follow its backward "
            "pass. Use reverse mode, or give its autograd.Function a `jvp`."
        )
    return moved


def _dot(left: Tensors, right: Tensors) -> tuple[float, float]:
    """The real part of the product, and the scale of its rounding error."""
    terms = [(a.detach() * b.detach()).real.double() for a, b in zip(left, right, strict=True)]
    return sum(float(t.sum()) for t in terms), sum(float(t.norm()) for t in terms)


def as_source(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` as a node of its own, at which a gradient can be taken."""
    return tensor.view_as(tensor) if tensor.requires_grad else tensor.clone().requires_grad_()


def is_connected(outputs: Sequence[torch.Tensor]) -> bool:
    return any(y.requires_grad for y in outputs if is_inexact(y))


def graph_of(tensors: Tensors) -> Iterator[Any]:
    """The nodes of the autograd graph behind `tensors`."""
    seen, pending = set(), [tensor.grad_fn for tensor in tensors]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            pending += [parent for parent, _ in node.next_functions]


@functools.cache
def _load_forward_mode() -> None:
    """PyTorch's first dual tensor warns of PyTorch's own use of TorchScript."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`torch.jit.script` is")
        forward_ad.make_dual(torch.zeros(()), torch.zeros(()))
