"""A module in training or evaluation mode, run with the parameters and buffers of each call."""

import contextlib
import functools
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from jaxops.torch import _ambient as ambient
from jaxops.torch._audit import Visit, audit
from jaxops.torch._copying import copy_module
from jaxops.torch._module_copy import ModuleCopy, weights_of
from jaxops.torch._objects import walk
from jaxops.torch._slots import find_slots
from jaxops.torch._snapshot import Snapshot
from jaxops.torch._target import INDEX_CASTS, Target, Tensors
from jaxops.torch._tensors import is_inexact, memory_of
from jaxops.torch._watch import Watch, tensors_in

_DOUBLE_CASTS = {
    **INDEX_CASTS,
    np.dtype(np.float32): np.dtype(np.float64),
    np.dtype(np.complex64): np.dtype(np.complex128),
}

_READS_VALUES = frozenset({"item", "tolist", "numpy", "__bool__", "__float__", "__array__"})

_version = operator.attrgetter("_version")


class ModuleTarget(Target):
    """One mode of a module. Whatever a call assigns in it, the next call does not see."""

    def __init__(self, source: ModuleCopy, method: str, is_train: bool) -> None:
        self._source, self._method, self.returns_state = source, method, is_train
        self.infer_keywords = {"is_train": is_train}
        self._names = [*source.params, *source.state]
        self.weights = [*source.params.values(), *source.state.values()]
        self.state = range(len(source.params), len(self.weights))
        inexact = {t.dtype for t in weights_of(source.module) if is_inexact(t)}
        if inexact and inexact <= {torch.float64, torch.complex128}:
            self.input_casts = _DOUBLE_CASTS

        memo = {id(t): t for _, t in walk(source.module) if isinstance(t, torch.Tensor)}
        memo |= {id(tensor): _Stale.of(tensor, path) for tensor, path in source.stale}
        super().__init__(copy_module(source.module, memo))
        if is_train != source.module.training:
            self._switch_mode(is_train)

        # A closure may lead on to objects of the user's, which are not the copy's to restore.
        copied = set(map(id, memo.values()))
        self._objects = list(walk(self.code, within=lambda value: id(value) in copied))
        self._snapshot = Snapshot(self._objects)
        self._slots = list(find_slots(self._objects, self.weights, source.views))
        self._buffers = {}
        for name in source.state if is_train else ():
            owner, _, key = name.rpartition(".")
            self._buffers[name] = self.code.get_submodule(owner)._buffers, key
        replaced = {id(slot.original) for slot in self._slots}
        tensors = ((path, t) for path, t in self._objects if isinstance(t, torch.Tensor))
        self._constants = {path: t for path, t in tensors if id(t) not in replaced}
        self._harmless: set[str] = set()
        self._unaudited: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return ModuleTarget, (self._source, self._method, self.returns_state)

    def _switch_mode(self, is_train: bool) -> None:
        with ambient.default_modes(grad=False), Watch() as watch:
            self.code.train(is_train)
        watch.undo()
        for name, tensor in (*self.code.named_parameters(), *self.code.named_buffers()):
            if memory_of(tensor) in watch.written:
                raise ValueError(
                    f"{self.name}.train({is_train}) writes to `{name}`, which both modes share. "
                    f"Call module.train({is_train}) before from_torch_module."
                )

    def pop_writes(self) -> Collection[str]:
        writes, self._unaudited = self._unaudited, set()
        return writes

    @contextlib.contextmanager
    def holding(self, weights: Tensors) -> Iterator[Callable[..., Any]]:
        tensors = self._unreturned(weights)
        versions = list(map(_version, tensors.values()))
        placed = self._put_in(weights)
        try:
            yield self._call
        finally:
            self._take_out(placed)
            written = self._snapshot.restore()
        if versions != list(map(_version, tensors.values())):
            pairs = zip(tensors.items(), versions, strict=True)
            written.update(name for (name, tensor), old in pairs if tensor._version != old)
        if written:
            self._unaudited |= written.difference(self._harmless, self._buffers)

    def _unreturned(self, weights: Tensors) -> dict[str, torch.Tensor]:
        """The tensors in which a write would not reach the caller."""
        count = len(weights) - len(self._buffers)
        return dict(zip(self._names[:count], weights, strict=False)) | self._constants

    def _put_in(self, weights: Tensors) -> list[Any]:
        if self._buffers:  # The call may be repeated, so it updates copies.
            start = self.state.start
            weights = [*weights[:start], *[tensor.clone() for tensor in weights[start:]]]
        placed = [slot.make(weights) for slot in self._slots]
        for slot, value in zip(self._slots, placed, strict=True):
            slot.container[slot.key] = value
        return placed

    def _take_out(self, placed: list[Any]) -> None:
        """What the code itself assigned stays, for the snapshot to find."""
        for (container, key, original, _), value in zip(self._slots, placed, strict=True):
            try:
                if container[key] is value:
                    container[key] = original
            except LookupError:
                pass

    def _call(self, /, *inputs: Any, **keywords: Any) -> Any:
        # Calling the module itself runs its hooks.
        is_forward = self._method == "forward"
        fn = self.code if is_forward else operator.attrgetter(self._method)(self.code)
        output = fn(*inputs, **keywords)
        if not self.returns_state:
            return output
        # Read from the module, which may have assigned a buffer rather than written into it.
        return output, {name: store[key].detach() for name, (store, key) in self._buffers.items()}

    def with_state(self, output: Any, weights: Sequence[Any]) -> Any:
        state = {self._names[i]: weights[i] for i in self.state}
        return (output, state) if self.returns_state else output

    def forbidden(self) -> dict[int, str]:
        original = (
            "it reaches a weight of the original module, as through a global variable, where "
            "`params` could not replace it. Reach submodules through `self`."
        )
        return dict.fromkeys(self._source.originals, original) | {
            id(tensor): f"it holds `{name}` where a call's value cannot replace it, as in a set "
            "or a default argument. Hold it in an attribute, a list, a tuple or a dict."
            for name, tensor in zip(self._names, self.weights, strict=True)
        }

    def audit(
        self,
        weights: Tensors,
        inputs: Tensors,
        seed: int,
        call: Callable[[Callable[..., Any], Tensors], Any],
        noticed: Collection[str],
    ) -> None:
        def next_weights(result: Any) -> Tensors:
            if not self.returns_state:
                return weights
            return [*weights[: self.state.start], *[result[1][name] for name in self._buffers]]

        run = functools.partial(call, self._call)
        self._harmless |= audit(self._visit, run, weights, next_weights, inputs, seed)
        self._harmless.update(noticed)

    @contextlib.contextmanager
    def _visit(self, weights: Tensors) -> Iterator[Visit]:
        """Like `holding`, but it tells of every write, and undoes those in place as well."""
        weights = [tensor.clone() for tensor in weights]
        tensors = self._unreturned(weights)
        memories = {name: memory_of(tensor) for name, tensor in tensors.items()}
        snapshot, watch = Snapshot(self._objects, hidden=True), Watch(self.forbidden())
        placed = self._put_in(weights)

        def written() -> dict[str, Any]:
            self._take_out(placed)
            assigned = {k: v for k, v in snapshot.changes().items() if k not in self._buffers}
            return assigned | {k: t for k, t in tensors.items() if memories[k] in watch.written}

        try:
            yield Visit(watch, written)
        finally:
            snapshot.restore()
            watch.undo()


class _Stale(torch.Tensor):
    """Stands for a tensor computed from a parameter. The code may replace it, but not use it."""

    path: str

    @classmethod
    def of(cls, tensor: torch.Tensor, path: str) -> "_Stale":
        stale = tensor.as_subclass(cls)
        stale.path = path
        return stale

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs or {})
        if not any(True for _ in tensors_in(result)) and func.__name__ not in _READS_VALUES:
            return result  # Its shape or dtype, which are not stale.
        path = next(t.path for t in tensors_in((args, kwargs)) if isinstance(t, cls))
        raise ValueError(
            f"the module's `{path}` was computed from a parameter before conversion, so it would "
            "not follow `params`. Compute it in forward, or detach it to keep it constant."
        )
