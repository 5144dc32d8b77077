"""The forward, backward and tangent passes, on the host.

Each call's arrays are counted in the order of `(weights, keywords, *inputs)`. `casts` pairs some of
those positions with a wider dtype.
"""

import bisect
import contextlib
import dataclasses
import functools
import itertools
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
import torch
from jax.tree_util import PyTreeDef
from torch.autograd import forward_ad

from jaxops._extension import PrivateState
from jaxops.torch import _ambient as ambient
from jaxops.torch._target import Target
from jaxops.torch._tensors import flatten_result, to_array, to_tensor

Pairs = tuple[tuple[Any, Any], ...]

_UNGUARDED = contextlib.nullcontext()


@dataclasses.dataclass(slots=True)
class _Graph(PrivateState):
    """What a forward pass leaves for any number of backward passes."""

    tree: PyTreeDef
    sources: dict[int, torch.Tensor]
    outputs: list[torch.Tensor]
    weights: Any
    statics: dict[str, Any]
    seed: int | None


class Passes:
    """The three functions that a custom op calls for one target."""

    def __init__(self, target: Target, vectorized: bool, thread_safe: bool) -> None:
        self._target, self._vectorized = target, vectorized
        self._turn = _UNGUARDED if thread_safe else ambient.lock
        self._may_draw = self._may_write = False

    def prepare_for(self, *, unseen_draws: bool, writes: bool) -> None:
        """From now on, pay for what a call may do: draw without a key, or write into an input."""
        self._may_draw |= unseen_draws
        self._may_write |= writes

    def _guard(self, seed: int | None) -> contextlib.AbstractContextManager[Any]:
        return ambient.seeded(seed) if seed is not None or self._may_draw else self._turn

    def _seed(self, seed: np.ndarray | None) -> int | None:
        return None if seed is None or self._vectorized else int(seed)

    def forward(
        self,
        seed: Any,
        weights: Any,
        keywords: Any,
        *inputs: Any,
        ctx: Any,
        needs_grad: Any,
        statics: Pairs,
        casts: Pairs,
    ) -> Any:
        recorded = _positions(needs_grad[1:])
        arrays, tree = _flatten((weights, keywords, *inputs), casts)
        if self._vectorized:  # A shared input needs a gradient for each element of the batch.
            _broadcast(seed.ndim, recorded, arrays)
        seed, named = self._seed(seed), dict(statics)
        with self._guard(seed), ambient.default_modes(grad=bool(recorded)):
            tensors = list(map(to_tensor, arrays))
            sources = {i: tensors[i].requires_grad_() for i in recorded}
            if self._may_write:  # Autograd forbids writing into a source itself.
                for i in recorded[bisect.bisect_left(recorded, len(self._target.own_weights)) :]:
                    tensors[i] = tensors[i].clone()
            weights, keywords, *arguments = tree.unflatten(tensors)
            with self._target.holding(weights, named) as fn:
                outputs, out_tree = flatten_result(fn(*arguments, **keywords))
            ctx.graph = _Graph(tree, sources, outputs, weights, named, seed)
            return out_tree.unflatten(map(to_array, outputs))

    def backward(self, grad: Any, ctx: Any, needs_grad: Any) -> Any:
        graph = ctx.graph
        wanted = _positions(needs_grad[1:])
        # Not forward's seed, or a backward pass that draws would repeat forward's numbers.
        seed = None if graph.seed is None else graph.seed ^ 0x9E3779B9
        sources = [graph.sources[i] for i in wanted]
        # torch.utils.checkpoint runs parts of a module again, so its weights go back in place.
        with (
            self._guard(seed),
            ambient.default_modes(grad=torch.is_grad_enabled()),
            self._target.holding(graph.weights, graph.statics),
        ):
            outputs, cotangents = [], []
            for output, cotangent in zip(graph.outputs, jax.tree.leaves(grad), strict=True):
                if output.requires_grad:
                    outputs.append(output)
                    cotangents.append(to_tensor(_conjugate(cotangent)))
            found: Iterable[torch.Tensor | None] = [None] * len(sources)
            if outputs:
                found = torch.autograd.grad(
                    outputs, sources, cotangents, retain_graph=True, allow_unused=True
                )
            gradients: list[np.ndarray | None] = [None] * graph.tree.num_leaves
            for i, source, gradient in zip(wanted, sources, found, strict=True):
                gradients[i] = _conjugate(to_array(_or_zeros(gradient, source)))
        return None, *graph.tree.unflatten(gradients)

    def tangent(
        self,
        tangents: Any,
        seed: Any,
        weights: Any,
        keywords: Any,
        *inputs: Any,
        needs_grad: Any,
        statics: Pairs,
        casts: Pairs,
    ) -> Any:
        arrays, tree = _flatten((weights, keywords, *inputs), casts)
        directions, _ = _flatten(tangents[1:], casts)
        moving = _positions(needs_grad[1:])
        if self._vectorized:
            _broadcast(seed.ndim, moving, arrays, directions)
        with (
            ambient.lock,  # There is one dual level for the whole process.
            self._guard(self._seed(seed)),
            ambient.default_modes(grad=True),
            forward_ad.dual_level(),
        ):
            tensors = list(map(to_tensor, arrays))
            _load_forward_mode()
            for i in moving:
                tensors[i] = forward_ad.make_dual(tensors[i], to_tensor(directions[i]))
            weights, keywords, *arguments = tree.unflatten(tensors)
            with self._target.holding(weights, dict(statics)) as fn:
                outputs, out_tree = flatten_result(fn(*arguments, **keywords))
            moved = [_or_zeros(forward_ad.unpack_dual(y).tangent, y) for y in outputs]
            # A tangent that autograd knows to be zero has no memory until it is cloned.
            return out_tree.unflatten(to_array(tangent.clone()) for tangent in moved)


@functools.cache
def _load_forward_mode() -> None:
    """PyTorch's first dual tensor warns of PyTorch's own use of TorchScript."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`torch.jit.script` is")
        forward_ad.make_dual(torch.zeros(()), torch.zeros(()))


def _flatten(arguments: Any, casts: Pairs) -> tuple[list[np.ndarray], PyTreeDef]:
    arrays, tree = jax.tree.flatten(arguments)
    for i, dtype in casts:
        arrays[i] = arrays[i].astype(dtype)
    return arrays, tree


def _positions(flags: Any) -> list[int]:
    return list(itertools.compress(itertools.count(), jax.tree.leaves(flags)))


def _broadcast(rank: int, positions: Sequence[int], *groups: list[np.ndarray]) -> None:
    """Give the arrays at `positions` of each group the whole batch of all the groups."""
    batch = np.broadcast_shapes(*(x.shape[:rank] for group in groups for x in group))
    for group, i in itertools.product(groups, positions):
        if group[i].shape[:rank] != batch:
            group[i] = np.broadcast_to(group[i], batch + group[i].shape[rank:]).copy()


def _conjugate(array: np.ndarray) -> np.ndarray:
    """JAX's cotangents are the conjugates of PyTorch's."""
    return np.asarray(array.conj()) if array.dtype.kind == "c" else array


def _or_zeros(derivative: torch.Tensor | None, like: torch.Tensor) -> torch.Tensor:
    return torch.zeros_like(like) if derivative is None else derivative
