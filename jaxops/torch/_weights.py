"""The dicts of parameters and buffers that JAX holds: checking them, and writing them back."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import torch

from jaxops.torch._module_copy import ModuleCopy
from jaxops.torch._tensors import to_tensor


def flat_weights(source: ModuleCopy, params: Any, state: Any) -> list[Any]:
    """A call's weights in the module's order, with the state held constant as in PyTorch."""
    name = type(source.module).__name__
    _check_names(name, "params", params, source.params)
    _check_names(name, "state", state, source.state)
    for key, own in source.params.items():
        if np.shape(params[key]) != own.shape:
            raise ValueError(
                f"{name}: params[{key!r}] has shape {np.shape(params[key])}, not "
                f"{tuple(own.shape)}. For a stack of parameters, use jax.vmap."
            )
    buffers = map(state.__getitem__, source.state)
    return [
        *map(params.__getitem__, source.params),
        *(jax.lax.stop_gradient(x) if isinstance(x, jax.core.Tracer) else x for x in buffers),
    ]


def _check_names(name: str, what: str, given: Any, own: Mapping[str, Any]) -> None:
    if not isinstance(given, Mapping):
        problem = f"is a {type(given).__name__}"
    elif missing := own.keys() - given.keys():
        problem = f"lacks {sorted(missing)}"
    elif unknown := given.keys() - own.keys():
        problem = f"has the unknown names {sorted(unknown)}"
    else:
        return
    hint = " If the module has a `state` argument of its own, pass that by position."
    raise TypeError(
        f"{name}: `{what}` {problem}. Call apply(params, *inputs, state=state) with dicts like "
        f"those that from_torch_module returned.{hint if what == 'state' else ''}"
    )


def load_params(
    module: torch.nn.Module, params: Mapping[str, Any], state: Mapping[str, Any] | None = None
) -> None:
    """Write values from JAX into a module's own tensors, in their dtypes and on their devices.

    Args:
        module: The module that was converted, or one with the same names and shapes.
        params: Parameters by their PyTorch names. Any that it leaves out keep their values.
        state: Buffers, likewise.
    """
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"load_params takes an instance of torch.nn.Module first, not {module!r}.")
    pairs = [
        *_matched("params", params, dict(module.named_parameters(remove_duplicate=False))),
        *_matched("state", {} if state is None else state, dict(module.named_buffers())),
    ]
    with torch.no_grad():  # Only now, so that a mistake leaves the module as it was.
        for tensor, value in pairs:
            tensor.copy_(value)


def _matched(
    what: str, given: Mapping[str, Any], own: Mapping[str, torch.Tensor]
) -> list[tuple[torch.Tensor, torch.Tensor]]:
    if not isinstance(given, Mapping):
        raise TypeError(
            f"load_params: `{what}` is a {type(given).__name__}. "
            "Pass a dict like the one that from_torch_module returned."
        )
    if unknown := given.keys() - own.keys():
        raise ValueError(
            f"load_params: `{what}` has the names {sorted(unknown)}, which the module lacks. "
            "Pass parameters as `params` and buffers as `state`, by their PyTorch names."
        )
    for name, value in given.items():
        if np.shape(value) != own[name].shape:
            raise ValueError(
                f"load_params: {what}[{name!r}] has shape {np.shape(value)}, not "
                f"{tuple(own[name].shape)}. From a stack of values, pick one."
            )
    return [(own[name], to_tensor(np.array(value))) for name, value in given.items()]
