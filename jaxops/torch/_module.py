"""A private copy of a module, run with the parameters and buffers of each call."""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from jaxops.torch import _ambient as ambient
from jaxops.torch._copying import copy_module
from jaxops.torch._target import INDEX_CASTS, Target
from jaxops.torch._tensors import NUMPY_DTYPES, to_array

Tensors = dict[str, torch.Tensor]

_DOUBLE_CASTS = {
    **INDEX_CASTS,
    np.dtype(np.float32): np.dtype(np.float64),
    np.dtype(np.complex64): np.dtype(np.complex128),
}


class ModuleTarget(Target):
    """Its weights are `(params, state)`, and the static `is_train` picks the mode."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__(module)
        self._params = {name: p for name, p in module.named_parameters() if p.requires_grad}
        self._state = {name: b for name, b in module.named_buffers() if _is_array(b)}
        self.own_weights = jax.tree.leaves((self._params, self._state))
        self._modes: dict[bool, _Mode] = {}
        inexact = {t.dtype for t in _tensors(module) if t.is_floating_point() or t.is_complex()}
        if inexact and inexact <= {torch.float64, torch.complex128}:
            self.input_casts = _DOUBLE_CASTS

    @classmethod
    def of(cls, module: torch.nn.Module) -> "ModuleTarget":
        """The target for a copy of the user's `module`."""
        _check_convertible(module)
        with ambient.default_modes(grad=False):
            # deepcopy refuses attributes that are part of a graph, as weight_norm leaves them.
            memo = {id(t): t.detach().clone() for t in _attributes(module) if not t.is_leaf}
            try:
                private = copy_module(module, memo)
            except (TypeError, RuntimeError) as error:
                error.add_note(
                    "from_torch_module works on a copy of the module. Remove the attribute that "
                    "cannot be copied, or give the module a __deepcopy__ method."
                )
                raise
            target = cls(private.cpu())
        target.originals = weakref.WeakValueDictionary({id(t): t for t in _tensors(module)})
        return target

    def arrays(self) -> tuple[dict[str, jax.Array], dict[str, jax.Array]]:
        """The parameters and the state, for JAX."""
        params, state = (
            {name: _to_jax(name, tensor) for name, tensor in tensors.items()}
            for tensors in (self._params, self._state)
        )
        return params, state

    def checked(self, params: Any, state: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """A call's weights, with the state held constant as in PyTorch."""
        self._check_names("params", params, self._params)
        self._check_names("state", state, self._state)
        for name, own in self._params.items():
            if np.shape(params[name]) != own.shape:
                raise ValueError(
                    f"{self.name}: params[{name!r}] has shape {np.shape(params[name])}, not "
                    f"{tuple(own.shape)}. For a stack of parameters, use jax.vmap."
                )
        return dict(params), {
            name: jax.lax.stop_gradient(x) if isinstance(x, jax.core.Tracer) else x
            for name, x in state.items()
        }

    def _check_names(self, what: str, given: Any, own: Tensors) -> None:
        if not isinstance(given, Mapping):
            problem = f"is a {type(given).__name__}"
        elif missing := own.keys() - given.keys():
            problem = f"lacks {sorted(missing)}"
        elif unknown := given.keys() - own.keys():
            problem = f"has the unknown names {sorted(unknown)}"
        else:
            return
        raise TypeError(
            f"{self.name}: `{what}` {problem}. Call apply(params, *inputs, state=state) with dicts "
            "like those that from_torch_module returned."
        )

    def holding(self, weights: Any, statics: Mapping[str, Any]) -> Any:
        keywords = dict(statics)
        is_train = keywords.pop("is_train")
        if is_train not in self._modes:
            module = _sharing_tensors(self._fn)
            module.train(is_train)
            self._modes[is_train] = _Mode(module, is_train, self._params, self._state)
        params, state = weights
        return self._modes[is_train].holding(params, state, keywords)

    def with_state(self, output: Any, weights: Any, statics: Mapping[str, Any]) -> Any:
        return (output, weights[1]) if statics["is_train"] else output

    def scratch(self) -> "ModuleTarget":
        return ModuleTarget(self._fn)


class _Mode:
    """A module in training or evaluation mode, and the places where each of its weights goes.

    `torch.func.functional_call` looks for those places on every call.
    """

    def __init__(
        self, module: torch.nn.Module, is_train: bool, params: Tensors, state: Tensors
    ) -> None:
        self._module, self._is_train = module, is_train
        parts = list(module.modules())
        self._param_places = _places([part._parameters for part in parts], params)
        self._state_places = _places([part._buffers for part in parts], state)
        stores = (s for part in parts for s in (vars(part), part._parameters, part._buffers))
        self._originals = [(store, dict(store)) for store in stores]

    @contextlib.contextmanager
    def holding(
        self, params: Tensors, state: Tensors, statics: Mapping[str, Any]
    ) -> Iterator[Callable[..., Any]]:
        def call(*inputs: Any, **keywords: Any) -> Any:
            output = self._module(*inputs, **keywords, **statics)
            if not self._is_train:
                return output
            # Read from the module, which may have assigned a buffer rather than written into it.
            return output, {name: store[key].detach() for store, key, name in self._state_places}

        try:
            for store, key, name in self._param_places:
                store[key] = params[name]
            for store, key, name in self._state_places:
                store[key] = state[name]
            yield call
        finally:  # Whatever this call assigned, the next one does not see.
            for store, original in self._originals:
                store.clear()
                store.update(original)


def _places(stores: list[Tensors], tensors: Tensors) -> list[tuple[Tensors, str, str]]:
    """Each dict and key that holds one of `tensors`, with its name. A tied one has several."""
    names = {id(tensor): name for name, tensor in tensors.items()}
    return [
        (store, key, names[id(tensor)])
        for store in stores
        for key, tensor in store.items()
        if id(tensor) in names
    ]


def _tensors(module: torch.nn.Module) -> Iterator[torch.Tensor]:
    return itertools.chain(module.parameters(), module.buffers())


def _attributes(module: torch.nn.Module) -> list[torch.Tensor]:
    """The tensors that are neither parameters nor buffers."""
    values = (value for part in module.modules() for value in vars(part).values())
    return [value for value in values if isinstance(value, torch.Tensor)]


def _sharing_tensors(module: torch.nn.Module) -> torch.nn.Module:
    return copy_module(module, {id(t): t for t in (*_tensors(module), *_attributes(module))})


def _is_array(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and tensor.dtype in NUMPY_DTYPES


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
