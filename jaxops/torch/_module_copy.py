"""The private copy of a user's module, and what its tensors are to JAX."""

import itertools
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch

from jaxops.torch import _ambient as ambient
from jaxops.torch._autograd import graph_of
from jaxops.torch._copying import copy_module
from jaxops.torch._objects import walk
from jaxops.torch._tensors import NUMPY_DTYPES, memory_of, to_array


class View(NamedTuple):
    """How a tensor that shares the memory of a weight is made from it."""

    weight: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    is_detached: bool

    def of(self, weight: torch.Tensor) -> torch.Tensor:
        base = (weight.detach() if self.is_detached else weight).contiguous()
        return base.as_strided(self.shape, self.strides, base.storage_offset() + self.offset)


class ModuleCopy:
    """A copy that never runs or changes. Each mode runs a copy of it that shares its tensors."""

    def __init__(self, original: torch.nn.Module) -> None:
        _check_convertible(original)
        tensors = {id(t): (path, t) for path, t in walk(original) if isinstance(t, torch.Tensor)}
        with ambient.default_modes(grad=False):
            # deepcopy refuses tensors that are part of a graph, as weight_norm leaves them.
            memo: dict[int, Any] = {
                key: t.detach().clone() for key, (_, t) in tensors.items() if not t.is_leaf
            }
            try:
                self.module = copy_module(original, memo).cpu()
            except (TypeError, RuntimeError) as error:
                error.add_note(
                    "from_torch_module works on a copy of the module. Remove the attribute that "
                    "cannot be copied, or give the module a __deepcopy__ method."
                )
                raise
        self.params, self.state = _params(self.module), _state(self.module)
        self.views: list[tuple[torch.Tensor, View]] = []
        self.stale: list[tuple[torch.Tensor, str]] = []
        """Tensors computed from a parameter, which cannot follow a call's, with their paths."""
        self.originals: Any = weakref.WeakValueDictionary({id(t): t for t in weights_of(original)})

        weights = [*_params(original).values(), *_state(original).values()]
        by_memory = {memory_of(t): i for i, t in enumerate(weights) if t.numel()}
        for key in (tensors.keys() & memo.keys()) - set(map(id, weights)):
            path, tensor = tensors[key]
            shared = by_memory.get(memory_of(tensor))
            if shared is not None and (view := _view(tensor, weights[shared], shared)):
                self.views.append((memo[key], view))
            elif _descends_from(tensor, weights):
                self.stale.append((memo[key], path))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "originals": {}}

    def arrays(self) -> tuple[dict[str, jax.Array], dict[str, jax.Array]]:
        """The parameters and the state, for JAX."""
        params, state = (
            {name: _to_jax(name, tensor) for name, tensor in tensors.items()}
            for tensors in (self.params, self.state)
        )
        return params, state


def weights_of(module: torch.nn.Module) -> Iterator[torch.Tensor]:
    return itertools.chain(module.parameters(), module.buffers())


def _params(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {name: p for name, p in module.named_parameters() if p.requires_grad}


def _state(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    buffers = module.named_buffers()
    return {name: b for name, b in buffers if b.layout is torch.strided and b.dtype in NUMPY_DTYPES}


def _view(tensor: torch.Tensor, weight: torch.Tensor, position: int) -> View | None:
    offset = tensor.storage_offset() - weight.storage_offset()
    last = offset + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
    is_inside = offset >= 0 and last < weight.numel()
    if not (is_inside and weight.is_contiguous() and tensor.dtype == weight.dtype):
        return None
    return View(position, tuple(tensor.shape), tensor.stride(), offset, tensor.grad_fn is None)


def _descends_from(tensor: torch.Tensor, weights: list[torch.Tensor]) -> bool:
    sources = set(map(id, weights))
    return any(id(getattr(node, "variable", None)) in sources for node in graph_of([tensor]))


def _check_convertible(module: torch.nn.Module) -> None:
    if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
        raise TypeError(
            "from_torch_module cannot replace the weights of a TorchScript module. Pass the module "
            "that was scripted, or use from_torch, which holds the weights constant."
        )
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise ValueError(
                f"the module's `{name}` has no values yet. Run a lazy module once in PyTorch, or "
                "load a meta module's weights, before from_torch_module."
            )


def _to_jax(name: str, tensor: torch.Tensor) -> jax.Array:
    values = to_array(tensor)
    narrowed = values.astype(jax.dtypes.canonicalize_dtype(values.dtype))
    if values.dtype.kind in "iu" and not np.array_equal(values, narrowed):
        raise OverflowError(
            f"the module's `{name}` holds integers that do not fit {narrowed.dtype}. "
            "Turn on jax_enable_x64."
        )
    return jnp.asarray(narrowed)
