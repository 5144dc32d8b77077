"""The PyTorch code that an op runs."""

import contextlib
import functools
import types
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

Casts = Mapping[np.dtype, np.dtype]

INDEX_CASTS: Casts = {np.dtype(np.int32): np.dtype(np.int64)}


class Target:
    """A function, which has no weights. `ModuleTarget` adds them."""

    input_casts: Casts = INDEX_CASTS
    """The dtypes that inputs stand for while x64 is off."""
    originals: Mapping[int, Any] = types.MappingProxyType({})
    """The user's own tensors, by id, which the code must not reach."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self._fn = fn
        named = fn.func if isinstance(fn, functools.partial) else fn
        self.name: str = getattr(named, "__name__", type(named).__name__)
        self.own_weights: list[Any] = []
        """The tensor that each leaf of a call's weights replaces."""

    def holding(
        self, weights: Any, statics: Mapping[str, Any]
    ) -> contextlib.AbstractContextManager[Callable[..., Any]]:
        """The function of a call's input tensors, for as long as its weights are in place."""
        return contextlib.nullcontext(functools.partial(self._fn, **statics))

    def with_state(self, output: Any, weights: Any, statics: Mapping[str, Any]) -> Any:
        """The op's whole result, where the code itself returns `output`."""
        return output

    def scratch(self) -> "Target":
        """A stand-in for a trial run, which may leave fake tensors in its caches."""
        return self
