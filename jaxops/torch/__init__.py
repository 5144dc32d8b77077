"""PyTorch functions and modules as JAX operations."""

import functools
from collections.abc import Callable
from typing import Any

import jax

try:
    import torch
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(
        "jaxops.torch needs PyTorch. Install it with: pip install torch", name="torch"
    ) from None

from jaxops.torch._module import ModuleTarget
from jaxops.torch._op import TorchOp
from jaxops.torch._target import Target

__all__ = ["from_torch", "from_torch_module"]

_REFUSED = {
    "out_dtype": "PyTorch decides the result's dtype. Cast it in the function, or pass `infer`.",
    "zero_copy": "autograd keeps its inputs past the call, so they must be copies. Remove it.",
    "linear": "PyTorch gives both forward and reverse mode. Remove it.",
}
_REFUSED_FOR_MODULES = {
    **_REFUSED,
    "signature": "a module's parameters have no core dimensions. Use jax.vmap for batch axes.",
    "vectorized": "a module's parameters cannot take batch axes. Pass it the batch as one input.",
    "thread_safe": "all calls share one copy of the module, so they take turns. Remove it.",
}


def from_torch(fn: Callable[..., Any], /, **options: Any) -> Callable[..., Any]:
    """Make a function of PyTorch tensors work under jit, grad, jvp, vmap and sharding.

    The result's shapes are worked out while tracing. Gradients come from the autograd graph of the
    one forward run.

    Args:
        fn: Takes tensors or pytrees of them, and returns the same. Its results must depend on its
            arguments alone. Tensors that it closes over are constants.
        **options: Those of `custom_op`, except `out_dtype`, `zero_copy` and `linear`.

    Returns:
        A function called as `op(*inputs, key=None, **keywords)`. Positional arguments, and keywords
        that hold arrays, reach `fn` as tensors; other keywords are static. `key` seeds PyTorch's
        generator for the call, and drawing without one is an error.
    """
    if not callable(fn):
        raise TypeError(f"from_torch takes a function of tensors, not {fn!r}.")
    is_module = isinstance(fn, torch.nn.Module) and not isinstance(fn, torch.jit.ScriptModule)
    if is_module and _has_weights(fn):
        raise TypeError(
            f"this {type(fn).__name__} has parameters or buffers, which from_torch would neither "
            "differentiate nor protect. Use from_torch_module."
        )
    _refuse("from_torch", options, _REFUSED)
    target = Target(fn)
    torch_op = TorchOp(target, options)

    def op(*inputs: Any, key: jax.Array | None = None, **keywords: Any) -> Any:
        return torch_op(None, inputs, keywords, key)

    functools.update_wrapper(op, fn, updated=())
    op.__name__ = target.name
    del op.__wrapped__  # type: ignore[attr-defined]  # Its signature lacks `key`.
    return op


def from_torch_module(
    module: torch.nn.Module, /, **options: Any
) -> tuple[Callable[..., Any], dict[str, jax.Array], dict[str, jax.Array]]:
    """Make a pure JAX function of a `torch.nn.Module`.

    It works on a copy, so the module never changes, and later changes to it have no effect.

    Args:
        module: Any initialised module that `copy.deepcopy` can copy.
        **options: `infer`, `host_dtype`, `executor`, `max_saved` and `transport`, as for
            `custom_op`. `infer` describes the module's own inputs and output.

    Returns:
        `(apply, params, state)`. `params` holds the parameters that require a gradient and `state`
        the buffers, each by its PyTorch name. Frozen parameters are constants of `apply`.
    """
    if not isinstance(module, torch.nn.Module):
        raise TypeError(
            f"from_torch_module takes an instance of torch.nn.Module, not {module!r}. "
            "For a function, use from_torch."
        )
    _refuse("from_torch_module", options, _REFUSED_FOR_MODULES)
    target = ModuleTarget.of(module)
    torch_op = TorchOp(target, options)
    params, state = target.arrays()
    # On the host, where donating the returned state cannot delete it.
    initial_state = jax.tree.map(lambda x: jax.device_get(x).copy(), state)

    def apply(
        params: dict[str, Any],
        /,
        *inputs: Any,
        is_train: bool = False,
        key: jax.Array | None = None,
        state: dict[str, Any] | None = None,
        **keywords: Any,
    ) -> Any:
        """Run the module on `inputs` and `keywords`, with these parameters.

        Args:
            is_train: Run it as after `module.train()`, and return `(output, new_state)`. Otherwise
                run it as after `module.eval()`, and return the output.
            key: Seeds PyTorch's generator for the call. Drawing without one is an error.
            state: The buffers; by default, as they were when the module was converted.
        """
        if isinstance(is_train, jax.core.Tracer):
            raise TypeError(
                "is_train is being traced, but it decides what is returned. "
                "Pass a Python bool; under jit, list it in static_argnames."
            )
        weights = target.checked(params, initial_state if state is None else state)
        result = torch_op(weights, inputs, {**keywords, "is_train": bool(is_train)}, key)
        return (result[0], jax.lax.stop_gradient(result[1])) if is_train else result

    return apply, params, state


def _has_weights(module: torch.nn.Module) -> bool:
    return bool([*module.parameters(), *module.buffers()])


def _refuse(caller: str, options: dict[str, Any], reasons: dict[str, str]) -> None:
    for name, reason in reasons.items():
        if options.get(name) not in (None, False, ()):
            raise ValueError(f"{caller} does not take `{name}`: {reason}")
