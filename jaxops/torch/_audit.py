"""Whether it is right to forget what a module writes outside the state that it returns.

It is right when a second call cannot tell: its results, and what it leaves behind, are the same
whether or not the first call's writes were kept. A cache passes. A counter does not.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from jaxops.torch._constants import is_record
from jaxops.torch._random import seeded
from jaxops.torch._target import Tensors
from jaxops.torch._tensors import is_inexact
from jaxops.torch._watch import Watch

_DEPTH = 6


class Visit(NamedTuple):
    """A module with a call's weights in place."""

    watch: Watch
    written: Callable[[], dict[str, Any]]
    """Ends the calls, and gives the value now at each path that they wrote."""


def audit(
    visit: Callable[[Tensors], contextlib.AbstractContextManager[Visit]],
    run: Callable[[Tensors], Any],
    weights: Tensors,
    next_weights: Callable[[Any], Tensors],
    inputs: Tensors,
    seed: int,
) -> set[str]:
    """The paths that a call on `inputs` writes, all harmless, or else an error that names one."""

    def history(weights: Tensors, *calls: tuple[Tensors, int]) -> tuple[Any, Any, dict[str, Any]]:
        """The next call's weights, the last call's result, and all that the calls wrote."""
        with visit(weights) as (watch, written):
            for tensors, seed in calls:
                with seeded(seed), watch:
                    result = run([tensor.clone() for tensor in tensors])
            carried = [tensor.clone() for tensor in next_weights(result)]
            return carried, _digest(result), {k: _digest(v) for k, v in written().items()}

    first = inputs, seed
    carried, _, written = history(weights, first)
    if not written:
        return set()
    second: tuple[Tensors, int] = [_perturbed(tensor) for tensor in inputs], seed ^ 1
    try:
        _, ours, left_by_ours = history(carried, second)
    except Exception:  # The other values are outside the module's domain.
        second = inputs, seed ^ 1
        _, ours, left_by_ours = history(carried, second)
    _, theirs, left = history(weights, first, second)
    culprits = [k for k in left if k not in left_by_ours or not _same(left[k], left_by_ours[k])]
    if not culprits and _same(ours, theirs):
        return set(written)
    names = ", ".join(f"`{name}`" for name in sorted(culprits or written)[:5])
    raise ValueError(
        f"it writes to {names}, and its next call in PyTorch would depend on that. Here only "
        "buffers last, through `state`, and only with is_train=True. Keep the value in a buffer "
        "or return it; if the write initialises the module, run it once in PyTorch first."
    )


def _perturbed(tensor: torch.Tensor) -> torch.Tensor:
    """Other values, which are likely to be as valid."""
    return tensor * 0.75 + 0.125 if is_inexact(tensor) else tensor.roll(1)


def _digest(value: Any, depth: int = _DEPTH) -> Any:
    """The numbers in `value`, copied into nested lists."""
    if isinstance(value, torch.Tensor):
        return value.detach().to_dense().clone()
    if isinstance(value, np.ndarray):
        return value.tobytes()
    if isinstance(value, int | float | complex | str | bytes | np.generic):
        return repr(value)
    if isinstance(value, dict):
        value = list(value.values())
    elif is_record(value):
        value = list(vars(value).values())
    if isinstance(value, list | tuple) and depth:
        return [_digest(item, depth - 1) for item in value]
    return type(value)


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_same, a, b))
    if not (isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)):
        return type(a) is type(b) and a == b
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    if not (is_inexact(a) and a.numel()):
        return torch.equal(a, b)
    # A sum that several threads share may round differently from run to run.
    rounding = 4 * torch.finfo(a.dtype).eps * float(a.abs().nan_to_num(0, 0).max())
    return torch.allclose(a, b, rtol=0, atol=rounding, equal_nan=True)
