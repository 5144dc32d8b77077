"""The PyTorch code that an op runs."""

import contextlib
import functools
import types
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch

Casts = Mapping[np.dtype, np.dtype]
Tensors = Sequence[torch.Tensor]

INDEX_CASTS: Casts = {np.dtype(np.int32): np.dtype(np.int64)}


class Target:
    """A function, which has no weights. `ModuleTarget` adds them."""

    input_casts: Casts = INDEX_CASTS
    """The dtypes that inputs stand for while x64 is off."""
    weights: Tensors = ()
    """The tensor that each of a call's weights replaces: the parameters, then the state."""
    state: range = range(0)
    """Which of the weights are state."""
    returns_state = False
    infer_keywords: Mapping[str, Any] = types.MappingProxyType({})
    """What `infer` may name beside the call's own keywords."""

    def __init__(self, code: Any) -> None:
        self.code = code
        named = code.func if isinstance(code, functools.partial) else code
        self.name: str = getattr(named, "__name__", type(named).__name__)

    def holding(self, weights: Tensors) -> contextlib.AbstractContextManager[Callable[..., Any]]:
        """The function of a call's arguments, for as long as its weights are in place."""
        return contextlib.nullcontext(self.code)

    def with_state(self, output: Any, weights: Sequence[Any]) -> Any:
        """The op's whole result, where the code itself returns `output`."""
        return output

    def forbidden(self) -> dict[int, str]:
        """The error for each tensor, by id, that the code must not reach."""
        return {}

    def pop_writes(self) -> Collection[str]:
        """What calls have written since the last time, unless it is known to be harmless."""
        return ()

    def audit(
        self,
        weights: Tensors,
        inputs: Tensors,
        seed: int,
        call: Callable[[Callable[..., Any], Tensors], Any],
        noticed: Collection[str],
    ) -> None:
        """Refuse code that needs to remember something from one `call` to the next.

        Args:
            noticed: What such a call has just written.
        """
