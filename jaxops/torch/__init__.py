"""PyTorch functions and modules as JAX operations."""

import functools
import operator
from collections.abc import Callable, Mapping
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

from jaxops.torch._modes import Modes
from jaxops.torch._module_copy import ModuleCopy
from jaxops.torch._target import Target
from jaxops.torch._weights import flat_weights, load_params
from jaxops.torch._wrapper import Wrapper, declare_only

__all__ = ["from_torch", "from_torch_module", "load_params"]

_Examples = tuple[Any, ...] | Mapping[str, Any] | None

_REFUSED = {
    "out_dtype": "PyTorch decides the result's dtype. Cast it in the function, or pass `infer`.",
    "zero_copy": "autograd keeps its inputs past the call, so they must be copies. Remove it.",
    "linear": "PyTorch gives both forward and reverse mode. Remove it.",
    "static_argnames": "Python integers, strings and keywords without arrays are static already. "
    "Remove it, and pass a float by keyword.",
}
_REFUSED_FOR_MODULES = {
    **_REFUSED,
    "signature": "a module's parameters have no core dimensions. Use jax.vmap for batch axes.",
    "vectorized": "a module's parameters cannot take batch axes. Pass it the batch as one input.",
    "thread_safe": "all calls share one copy of the module, so they take turns. Remove it.",
}


def from_torch(
    fn: Callable[..., Any], /, *, example_inputs: _Examples = None, **options: Any
) -> Callable[..., Any]:
    """Make a function of PyTorch tensors work under jit, grad, jvp, vmap and sharding.

    The result's shapes are worked out while tracing. Gradients come from the autograd graph of the
    one forward run.

    Args:
        fn: Takes tensors or pytrees of them, and returns the same. Its results must depend on its
            arguments alone. Tensors that it closes over are constants.
        example_inputs: Values on which to find the shapes, for code that reads its inputs' values:
            a tuple for the positional arguments, or a dict of keywords.
        **options: Those of `custom_op`, except `out_dtype`, `zero_copy`, `linear` and
            `static_argnames`.

    Returns:
        A function called as `op(*inputs, key=None, **keywords)`. Arrays and positional floats
        reach `fn` as tensors, and everything else as it was written. `key` seeds the global
        generators of PyTorch, NumPy and Python for the call, and drawing without one is an error.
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
    declare_only(target.name, **options)
    wrapper = Wrapper(target, _as_arguments(example_inputs), options)

    def op(*inputs: Any, key: jax.Array | None = None, **keywords: Any) -> Any:
        return wrapper((), inputs, keywords, key)

    functools.update_wrapper(op, fn, ("__module__", "__qualname__", "__doc__"), ())
    op.__name__ = target.name
    del op.__wrapped__  # type: ignore[attr-defined]  # Its signature lacks `key`.
    return op


def from_torch_module(
    module: torch.nn.Module,
    /,
    *,
    method: str = "forward",
    example_inputs: _Examples = None,
    **options: Any,
) -> tuple[Callable[..., Any], dict[str, jax.Array], dict[str, jax.Array]]:
    """Make a pure JAX function of a `torch.nn.Module`.

    It works on a copy, so the module never changes, and later changes to it have no effect.

    Args:
        module: Any initialised module that `copy.deepcopy` can copy.
        method: The name of the method that `apply` calls.
        example_inputs: As for `from_torch`, without the parameters.
        **options: `infer`, `host_dtype`, `nan_on`, `executor`, `max_saved` and `transport`, as
            for `custom_op`. `infer` describes the module's own inputs and output.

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
    _check_method(module, method)
    declare_only(type(module).__name__, **options)
    source = ModuleCopy(module)
    modes = Modes(source, method, _as_arguments(example_inputs), options)
    params, state = source.arrays()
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
            is_train: Run it in training mode, and return `(output, new_state)`. Otherwise run it
                in evaluation mode, and return the output. In the mode that the module had when it
                was converted, each submodule keeps its own.
            key: Seeds the global generators for the call. Drawing without one is an error.
            state: The buffers; by default, as they were when the module was converted.
        """
        if isinstance(is_train, jax.core.Tracer):
            raise TypeError(
                "is_train is being traced, but it decides what is returned. "
                "Pass a Python bool; under jit, list it in static_argnames."
            )
        weights = flat_weights(source, params, initial_state if state is None else state)
        result = modes.wrapper(bool(is_train))(weights, inputs, keywords, key)
        return (result[0], jax.lax.stop_gradient(result[1])) if is_train else result

    return apply, params, state


def _as_arguments(examples: _Examples) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(examples, Mapping):
        return (), dict(examples)
    if isinstance(examples, tuple | None):
        return examples or (), {}
    raise TypeError(
        f"example_inputs is a {type(examples).__name__}. Pass a tuple for the positional "
        "arguments, even for one, or a dict of keywords."
    )


def _check_method(module: torch.nn.Module, method: str) -> None:
    try:
        found = operator.attrgetter(method)(module)
    except (AttributeError, TypeError):
        found = None
    if not callable(found):
        raise ValueError(
            f"this {type(module).__name__} has no method {method!r}. "
            'Pass the name of one, as in method="encode".'
        )


def _has_weights(module: torch.nn.Module) -> bool:
    return bool([*module.parameters(), *module.buffers()])


def _refuse(caller: str, options: dict[str, Any], reasons: dict[str, str]) -> None:
    for name, reason in reasons.items():
        if options.get(name) not in (None, False, ()):
            raise ValueError(f"{caller} does not take `{name}`: {reason}")
