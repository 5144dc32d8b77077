"""Kernels: pure functions of flat tensors. One runs the user's code, and derivatives wrap it."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.tree_util import PyTreeDef

from jaxops.torch import _ambient as ambient
from jaxops.torch import _random
from jaxops.torch._arguments import Arguments
from jaxops.torch._autograd import is_connected
from jaxops.torch._batching import (
    RowMajorGradients,
    Shape,
    UnbatchableError,
    element,
    expanded,
    is_stack_of_matrices,
    refusing_requires_grad,
    vmapped,
)
from jaxops.torch._objects import walk
from jaxops.torch._pytrees import flatten_result
from jaxops.torch._snapshot import Snapshot
from jaxops.torch._target import Target, Tensors
from jaxops.torch._tensors import is_inexact

_BACKWARD_STREAM = 0x9E3779B9  # So that a backward pass does not draw forward's numbers again.
# vmap loops over fused attention, and the backward pass of that loop is quadratic in the batch.
# Plain attention is quadratic in the keys instead: up to this many, it is as small as other layers.
_SHORT_ATTENTION = 256
# With no backward pass, that loop is the cheaper from this many keys: plain attention makes three
# extra passes over its scores, and copies its operands.
_TINY_ATTENTION = 64


class ResultChangedError(ValueError):
    """The code returned other shapes, or another structure, than it was expected to."""


@dataclasses.dataclass(frozen=True)
class Result:
    """One output of a kernel, for one element of a batch."""

    shape: Shape
    dtype: np.dtype
    summed: tuple[bool, ...] = ()
    """Along which of the last batch axes it is a sum, as a shared input's gradient is."""

    def batch(self, batch: Shape) -> Shape:
        flags = ((False,) * len(batch) + self.summed)[len(self.summed) :]
        return tuple(1 if flag else size for flag, size in zip(flags, batch, strict=True))

    @property
    def is_inexact(self) -> bool:
        return jnp.issubdtype(self.dtype, jnp.inexact)


@dataclasses.dataclass(frozen=True)
class Findings:
    """What a trial run showed. The defaults assume the worst, for code that had none."""

    is_conclusive: bool = False
    """Whether the code ran without reading a value, so that every call takes the same path."""
    draws: bool = True
    writes_inputs: bool = True
    writes_elsewhere: bool = True
    attention_length: int = 0
    """The most keys in a call of fused attention, or 0 if none was seen."""


class Kernel:
    """A function of tensors that have the leading axes `batch`, or size 1 where they are shared."""

    code: "Code"
    """The kernel that runs the user's code. Its inputs come first."""
    inputs: Sequence[jax.ShapeDtypeStruct]
    results: Sequence[Result]
    usages: frozenset[frozenset[int]] = frozenset()
    """The sets of outputs from which gradients have been taken, where there is a choice."""

    def __call__(self, tensors: Tensors, batch: Shape) -> Tensors:
        raise NotImplementedError

    def check_differentiable(self, tensors: Tensors, batch: Shape, used: Iterable[int]) -> None:
        """Called before giving zeros, when no `used` output depends on a differentiated input."""

    @functools.cached_property
    def smooth(self) -> list[int]:
        """The outputs that have derivatives."""
        return [i for i, result in enumerate(self.results) if result.is_inexact]


@dataclasses.dataclass(eq=False)
class Code(Kernel):
    """The user's code, as a function of the seed if there is one, the weights and the arrays."""

    target: Target
    arguments: Arguments
    inputs: Sequence[jax.ShapeDtypeStruct]
    casts: Sequence[tuple[int, np.dtype]]
    """Inputs that are 32 bits wide only because x64 is off, and what they stand for."""
    has_seed: bool
    results: Sequence[Result]
    out_tree: PyTreeDef
    is_declared: bool
    """Whether the results come from `infer`, and not from a trial run."""
    findings: Findings
    is_vectorized: bool

    def __post_init__(self) -> None:
        self.code = self
        first_array = self.has_seed + len(self.target.weights)
        self._weights, self._arrays = slice(self.has_seed, first_array), slice(first_array, None)
        self._is_audited = self.findings.is_conclusive and not self.findings.writes_elsewhere
        self._vmapped_kinds: set[object] = set()

    def __call__(self, tensors: Tensors, batch: Shape) -> Tensors:
        if not self._is_audited:
            self._audit(tensors, batch)
        run = functools.partial(self._run_batch if batch else self._run, tensors, batch)
        if self.has_seed:
            with _random.seeded(_first(tensors[0])):
                outputs = run()
        else:
            outputs = run() if self.findings.is_conclusive else _random.refusing_draws(run)
        if writes := self.target.pop_writes():
            self._audit(tensors, batch, writes)
        return outputs

    @contextlib.contextmanager
    def backward_scope(self, tensors: Tensors, batch: Shape) -> Iterator[None]:
        """A backward pass may draw, and a checkpoint runs parts of a module again."""
        with contextlib.ExitStack() as stack:
            if self.has_seed:
                stack.enter_context(_random.seeded(_first(tensors[0]) ^ _BACKWARD_STREAM))
            if not batch:
                stack.enter_context(self.target.holding(tensors[self._weights]))
            yield

    def check_differentiable(self, tensors: Tensors, batch: Shape, used: Iterable[int]) -> None:
        state = [self.has_seed + i for i in self.target.state]
        sources = [
            tensor.detach().requires_grad_(is_inexact(tensor) and i not in state)
            for i, tensor in enumerate(tensors)
        ]
        with ambient.default_modes(grad=True):
            outputs = self(sources, batch)
        if is_connected([outputs[i] for i in used]):
            return
        raise ValueError(
            "PyTorch's autograd connects the result to none of the inputs, as after `.detach()`, "
            "`.numpy()` or `no_grad`, so it has no derivative. Keep the computation in PyTorch; "
            "or if the result is meant to be constant, apply jax.lax.stop_gradient to it. "
            "Where only one branch is constant, have it return `0 * x.sum() + constant`."
        )

    def _run(self, tensors: Tensors, batch: Shape = ()) -> Tensors:
        arrays = tensors[self._arrays]
        if self.findings.writes_inputs:  # A run may be repeated, and a source may not be written.
            arrays = [tensor.clone() for tensor in arrays]
        with self.target.holding(tensors[self._weights]) as fn:
            outputs, tree = call_flat(fn, self.arguments, arrays)
        if tree != self.out_tree:
            outputs = self._reordered(outputs, tree)
        for output, result in zip(outputs, self.results, strict=True):
            if output.shape[len(batch) :] != result.shape:
                raise self._changed(f"the shape {tuple(output.shape)}", (*batch, *result.shape))
        return outputs

    def _run_batch(self, tensors: Tensors, batch: Shape) -> Tensors:
        run = self._run if self.is_vectorized else self._run_vmapped
        return [expanded(output, batch) for output in run(tensors, batch)]

    def _run_vmapped(self, tensors: Tensors, batch: Shape) -> Tensors:
        inputs, rank = list(tensors), len(batch)
        has_own_seeds = self.has_seed and inputs[0].numel() > 1
        before = has_own_seeds and _random.fingerprint()
        if self.has_seed:
            inputs[0] = inputs[0].new_zeros((1,) * rank)
        if self.target.returns_state:  # Each element updates a state of its own.
            for i in self.target.state:
                inputs[self.has_seed + i] = expanded(inputs[self.has_seed + i], batch)
        # Under vmap no branch depends on a value, so one watched run speaks for all like it.
        kind = tuple((x.requires_grad, x.shape[:rank].numel() == 1) for x in inputs)
        sources = [x for x in inputs if x.requires_grad]
        most_keys = max(_SHORT_ATTENTION, math.prod(batch)) if sources else _TINY_ATTENTION - 1
        with contextlib.ExitStack() as stack:
            if sources and kind not in self._vmapped_kinds:
                stack.enter_context(refusing_requires_grad())
            if 0 < self.findings.attention_length <= most_keys:
                stack.enter_context(ambient.no_flash_attention)
            if any(is_stack_of_matrices(x, rank) for x in inputs[self._weights] if x.requires_grad):
                stack.enter_context(RowMajorGradients())
            outputs = vmapped(self._run, inputs, rank)
        if has_own_seeds and _random.fingerprint() != before:
            raise UnbatchableError("each element draws from a key of its own")
        self._vmapped_kinds.add(kind)
        return outputs

    def _audit(self, tensors: Tensors, batch: Shape, noticed: Collection[str] = ()) -> None:
        def call(fn: Callable[..., Any], arrays: Tensors) -> Any:
            outputs, tree = call_flat(fn, self.arguments, arrays)
            return tree.unflatten(outputs)

        first = [element(tensor.detach(), (0,) * len(batch)) for tensor in tensors]
        seed = _first(first[0]) if self.has_seed else 0
        with ambient.default_modes(grad=False):
            self.target.audit(first[self._weights], first[self._arrays], seed, call, noticed)
        self._is_audited = True

    def _reordered(self, outputs: Tensors, tree: PyTreeDef) -> list[torch.Tensor]:
        """`infer` may give a tuple for a list, or a dict for a dataclass."""
        found, expected = dict(zip(_paths(tree), outputs, strict=True)), _paths(self.out_tree)
        # In another process, a named tuple made for PyTorch's is another class of the same name.
        is_alike = self.is_declared or str(tree) == str(self.out_tree)
        if not is_alike or found.keys() != set(expected):
            raise self._changed(tree, self.out_tree)
        return [found[path] for path in expected]

    def _changed(self, found: Any, expected: Any) -> ResultChangedError:
        source = "`infer` declares" if self.is_declared else "the trial run gave"
        return ResultChangedError(
            f"it returned {found}, but {source} {expected}. JAX needs shapes that do not depend "
            "on values: pad the result, or pass `example_inputs` or `infer` that match this call."
        )


def call_flat(
    fn: Callable[..., Any], arguments: Arguments, arrays: Tensors
) -> tuple[list[torch.Tensor], PyTreeDef]:
    """Call `fn`, and flatten its result. An object among the constants ends as it began."""
    inputs, keywords = arguments.join(arrays)
    if not arguments.objects:
        return flatten_result(fn(*inputs, **keywords))
    snapshot = Snapshot(walk(arguments.objects, within=lambda value: not callable(value)))
    try:
        return flatten_result(fn(*inputs, **keywords))
    finally:
        snapshot.restore()


def _first(seeds: torch.Tensor) -> int:
    return int(seeds.reshape(-1)[0])


def _paths(tree: PyTreeDef) -> list[str]:
    numbered = jax.tree.leaves_with_path(tree.unflatten(range(tree.num_leaves)))
    return [jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in numbered]
