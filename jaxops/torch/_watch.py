"""Watching one thread's PyTorch operators for random draws and for writes in place."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from jaxops.torch._tensors import memory_of

# An operator that can draw does not when one of these arguments is zero or False.
_SWITCHES = frozenset({"dropout", "dropout_p", "train", "training"})
# Batch norm updates these in training, though its schema does not say so.
_STATISTICS = frozenset({"running_mean", "running_var"})


class Watch(contextlib.ExitStack):
    """A context that notes what the code inside does, and lets its writes be undone.

    Args:
        forbidden: The error for each tensor, by id, that no operator may take.
    """

    def __init__(self, forbidden: Mapping[int, str] | None = None) -> None:
        super().__init__()
        self.has_drawn = False
        self.used_draw: str | None = None
        """An operator whose numbers were used. LayerDrop draws in evaluation, and ignores them."""
        self.written: set[int] = set()
        """The memory, from before the watch, that was written."""
        self.attention_length = 0
        """The most keys that fused attention took."""
        self._forbidden = forbidden or {}
        self._unused_draws: dict[int, tuple[str, torch.Tensor]] = {}
        self._created: set[int] = set()
        self._aliases: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._backups: list[tuple[Any, Any]] = []

    def __enter__(self) -> "Watch":
        self.enter_context(OnFunction(self._on_function))
        self.enter_context(_OnOperator(self._on_operator))
        return self

    def undo(self) -> None:
        """Put back every tensor from before the watch, which must have ended."""
        for storage, backup in self._backups:
            if storage.nbytes() != backup.nbytes():
                storage.resize_(backup.nbytes())
            storage.copy_(backup)
        for tensor, alias in self._aliases.values():
            tensor.data = alias

    def note_use(self, values: Any) -> None:
        for tensor in tensors_in(values) if self._unused_draws else ():
            if memory_of(tensor) in self._unused_draws:
                self.used_draw = self.used_draw or self._unused_draws[memory_of(tensor)][0]

    def _on_function(self, func: Any, args: Any, kwargs: Any) -> None:
        self.note_use((args, kwargs))  # `.tolist()` and `.numpy()` reach no operator.
        if func == torch.Tensor.data.__set__:
            self._before_write(args[0])

    def _on_operator(self, func: Any, args: Any, kwargs: Any) -> Any:
        inputs = list(tensors_in((args, kwargs)))
        for tensor in inputs:
            if id(tensor) in self._forbidden:
                raise ValueError(self._forbidden[id(tensor)])
        parameters = func._schema.arguments
        defaults = {p.name: p.default_value for p in parameters}
        given = defaults | dict(zip(defaults, args, strict=False)) | kwargs
        is_off = any(given.get(name) == 0 for name in _SWITCHES)
        for p in parameters:
            is_statistic = p.name in _STATISTICS and not is_off
            if is_statistic or (p.alias_info is not None and p.alias_info.is_write):
                for tensor in tensors_in(given[p.name]):
                    self._before_write(tensor)

        if func is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default:
            self.attention_length = max(self.attention_length, given["key"].shape[-2])

        result = func(*args, **kwargs)
        self._created |= set(map(memory_of, tensors_in(result))) - set(map(memory_of, inputs))
        can_draw = torch.Tag.nondeterministic_seeded in func.tags
        if can_draw and not is_off and _is_global(given.get("generator")):
            self.has_drawn, name = True, str(func.overloadpacket)
            if inputs or not isinstance(result, torch.Tensor):
                self.used_draw = self.used_draw or name
            else:
                self._unused_draws[memory_of(result)] = name, result
        elif func is not torch.ops.aten.detach.default:  # PyTorch detaches what a factory returns.
            self.note_use(inputs)
        return result

    def _before_write(self, tensor: torch.Tensor) -> None:
        memory = memory_of(tensor)
        if memory in self._created:
            return
        has_values = not isinstance(tensor, FakeTensor) and memory != id(tensor)
        if has_values:
            self._aliases.setdefault(id(tensor), (tensor, tensor.data))
            if memory not in self.written:
                self._backups.append((tensor.untyped_storage(), tensor.untyped_storage().clone()))
        self.written.add(memory)


class OnFunction(TorchFunctionMode):
    """Tells `observe` of each PyTorch function, method or property before it runs."""

    def __init__(self, observe: Callable[[Any, Any, Any], None]) -> None:
        super().__init__()
        self._observe = observe

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._observe(func, args, kwargs or {})
        return func(*args, **kwargs or {})


class _OnOperator(TorchDispatchMode):
    def __init__(self, run: Callable[[Any, Any, Any], Any]) -> None:
        super().__init__()
        self._run = run

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._run(func, args, kwargs or {})


def _is_global(generator: torch.Generator | None) -> bool:
    return generator is None or generator._cdata == torch.default_generator._cdata


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)
