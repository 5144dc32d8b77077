"""A trial run while tracing, which finds the result's shapes and what else the code does."""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
import torch
from jax.tree_util import PyTreeDef
from torch._subclasses.fake_tensor import FakeTensorMode

from jaxops.torch import _ambient as ambient
from jaxops.torch import _random
from jaxops.torch._arguments import Arguments
from jaxops.torch._kernel import Findings, call_flat
from jaxops.torch._objects import walk
from jaxops.torch._snapshot import Snapshot
from jaxops.torch._target import Target, Tensors
from jaxops.torch._tensors import TORCH_DTYPES, memory_of, numpy_dtype, to_tensor
from jaxops.torch._watch import Watch

_fake_logger = logging.getLogger(FakeTensorMode.__module__)

_MADE_UP = (
    "Raised in a trial run on made-up values, which finds the result's shapes. If only the values "
    "are at fault, pass better ones as `example_inputs`, or declare the shapes with `infer`."
)

Structs = Sequence[jax.ShapeDtypeStruct]
Values = Sequence[np.ndarray | None]


class Trial(NamedTuple):
    results: Structs
    tree: PyTreeDef
    draw: str | None
    """A global generator, or an operator, whose numbers the code used."""
    findings: Findings


def try_out(
    target: Target,
    arguments: Arguments,
    structs: Structs,
    values: Callable[[], Sequence[Values]],
) -> Trial:
    """Run the code on fake tensors, or else on real ones, and undo whatever it changed.

    Args:
        structs: The weights and then the arrays, in the dtypes that the code sees.
        values: Gives sets of numbers for those, best first. What one lacks is made up.
    """
    with _random.seeded(0), ambient.default_modes(grad=False):
        was_disabled, _fake_logger.disabled = _fake_logger.disabled, True
        try:
            return _observe(target, arguments, lambda: _fakes(structs), is_conclusive=True)
        except Exception:
            pass  # Either the code needs values, or the real run gives the clearer error.
        finally:
            _fake_logger.disabled = was_disabled
    known = values()  # Outside the lock, which the call that computes them may need.
    with _random.seeded(0), ambient.default_modes(grad=False):
        return _try_real(target, arguments, structs, known)


def _try_real(
    target: Target, arguments: Arguments, structs: Structs, candidates: Sequence[Values]
) -> Trial:
    failures = []
    for values in candidates:
        made_up = [struct for struct, value in zip(structs, values, strict=True) if value is None]
        # Zero is the safest index, but no length or divisor.
        for integer in (0, 1) if any(s.dtype.kind in "biu" for s in made_up) else (0,):
            make = functools.partial(_examples, structs, values, integer)
            try:
                return _observe(target, arguments, make, is_conclusive=False)
            except Exception as error:
                if made_up:
                    error.add_note(_MADE_UP)
                failures.append(error)
    raise failures[0]


def _examples(structs: Structs, values: Values, integer: int) -> list[torch.Tensor]:
    return [_example(s, value, integer) for s, value in zip(structs, values, strict=True)]


def _fakes(structs: Structs) -> list[torch.Tensor]:
    # The mode ends here, so that constants which the code makes, and may cache, are real.
    with FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False):
        return [torch.empty(s.shape, dtype=TORCH_DTYPES[s.dtype], device="cpu") for s in structs]


def _example(struct: jax.ShapeDtypeStruct, value: np.ndarray | None, integer: int) -> torch.Tensor:
    dtype = TORCH_DTYPES[struct.dtype]
    if value is not None:  # Repeated or cut, where the example has another size.
        return to_tensor(np.resize(value, struct.shape).astype(struct.dtype, order="C"))
    if dtype.is_floating_point or dtype.is_complex:  # Inside the domain of most functions.
        return torch.empty(struct.shape, device="cpu").uniform_(0.25, 0.75).to(dtype)
    return torch.full(struct.shape, integer, dtype=dtype, device="cpu")


def _observe(
    target: Target, arguments: Arguments, make: Callable[[], Tensors], is_conclusive: bool
) -> Trial:
    count = len(target.weights)
    reachable = list(walk([target.code, *arguments.objects], into_code=True))

    def run() -> Trial:
        tensors = make()
        inputs = set(map(memory_of, tensors[count:]))
        snapshot, watch = Snapshot(reachable, hidden=True), Watch(target.forbidden())
        try:
            with watch, target.holding(tensors[:count]) as fn:
                leaves, tree = call_flat(fn, arguments, tensors[count:])
            watch.note_use(leaves)
            results = [jax.ShapeDtypeStruct(tuple(t.shape), numpy_dtype(t)) for t in leaves]
        finally:
            assigned = snapshot.restore().union(target.pop_writes())
            watch.undo()
        if not results:
            raise TypeError(
                "it returned no tensor. Return the result, even after an in-place update."
            )
        findings = Findings(
            is_conclusive,
            draws=watch.has_drawn,
            writes_inputs=not is_conclusive or bool(watch.written & inputs),
            writes_elsewhere=bool(assigned or watch.written - inputs),
            attention_length=watch.attention_length,
        )
        return Trial(results, tree, watch.used_draw, findings)

    trial, source = _random.find_draw(run)
    return trial._replace(draw=trial.draw or source)
