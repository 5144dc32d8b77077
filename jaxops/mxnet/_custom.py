"""`mx.nd.Custom`: a registered operator class as a `custom_op`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxops import CustomOp
from jaxops._extension import adapter_op, naming, one_key
from jaxops.mxnet import _passes
from jaxops.mxnet._plan import ArrayType, Plan, make_plan
from jaxops.mxnet._scope import current
from jaxops.mxnet._surface import explain_removed_name
from jaxops.mxnet.ndarray._array import NDArray
from jaxops.mxnet.operator import CustomOpProp, _registered


def Custom(
    *inputs: Any,
    op_type: str,
    is_train: bool | None = None,
    aux: Sequence[Any] | None = None,
    key: Any = None,
    name: str | None = None,
    **kwargs: Any,
) -> Any:
    """Apply a registered operator class, under jit, grad and vmap too.

    Args:
        inputs: An array for each of `list_arguments`. NDArrays alone give NDArrays; anything else
            gives JAX arrays.
        op_type: The name given to `mx.operator.register`.
        is_train: The training flag of both passes. It is required, except inside another operator
            class, whose flag it then takes.
        aux: An array for each of `list_auxiliary_states`. They get no gradient.
        key: A JAX key, which seeds `mx.nd.random` and `np.random` for this call's two passes.
            Drawing without one is an error.
        name: Ignored.
        kwargs: Passed to the `CustomOpProp` as strings.

    Returns:
        The output, or a list of several. With `aux`, the pair `(outputs, new_aux)`.
    """
    prop_class = _registered(op_type)
    try:
        if type(is_train) is not bool:
            is_train = _training_flag(is_train)
        if key is not None:
            key = jax.random.key_data(one_key(key))
        if not (aux is None or isinstance(aux, list | tuple)):
            raise TypeError(f"aux is a {type(aux).__name__}. Pass a list of arrays: aux=[...].")
        states = tuple(aux or ())
        on_host = _are_ndarrays(inputs + states) and not isinstance(key, jax.core.Tracer)
        inputs, in_types = _read(inputs, on_host)
        states, aux_types = _read(states, on_host)
        keywords = tuple([(word, _as_string(word, value)) for word, value in kwargs.items()])
        plan, op = _build(op_type, prop_class, keywords, in_types, aux_types)
    except (TypeError, ValueError):
        with naming(op_type):
            raise
    except AttributeError as error:
        explain_removed_name(error)
        raise

    if on_host:
        seed = None if key is None else np.asarray(key)
        _, outputs, new_aux = _passes.forward(plan, inputs, states, seed, is_train)
    else:
        outputs, new_aux = op(inputs, _without_gradient(states), key, is_train=is_train)
        new_aux = _without_gradient(new_aux)
    result = outputs[0] if len(outputs) == 1 else list(outputs)
    return result if aux is None else (result, list(new_aux))


@functools.lru_cache(256)
def _build(
    op_type: str,
    prop_class: Callable[..., CustomOpProp],
    keywords: tuple[tuple[str, str], ...],
    in_types: tuple[ArrayType, ...],
    aux_types: tuple[ArrayType, ...],
) -> tuple[Plan, CustomOp]:
    plan = make_plan(prop_class(**dict(keywords)), in_types, aux_types)

    def infer(*_: Any) -> Any:
        groups = plan.outputs, plan.aux
        return tuple([jax.ShapeDtypeStruct(b.shape, b.dtype) for b in group] for group in groups)

    def forward(inputs: Any, aux: Any, key: Any, *, is_train: bool, ctx: Any) -> Any:
        finished = _passes.forward(plan, inputs, aux, key, is_train)
        ctx.unused = _passes.Unused(finished)
        return [x._data for x in finished.out_data], [x._data for x in finished.aux]

    def backward(
        grad: Any, inputs: Any, aux: Any, key: Any, is_train: bool, ctx: Any, needs_grad: Any
    ) -> Any:
        gradients = _passes.backward(
            plan, ctx.unused, grad[0], inputs, aux, key, is_train, needs_grad[0]
        )
        return tuple(gradients), None, None

    forward.__name__ = op_type
    remedy = "An MXNet class has first derivatives in reverse mode only: use jaxops.custom_op."
    op = adapter_op(forward, infer=infer, remedy=remedy)
    op.def_backward(backward)
    return plan, op


def _training_flag(value: Any) -> bool:
    if value is None and current.scope is not None:
        return current.scope.is_train
    if value is None:
        raise TypeError(
            "is_train is required, since JAX has no training mode to read it from. "
            "Pass is_train=True or is_train=False."
        )
    if not isinstance(value, int | np.bool_):
        raise TypeError(
            f"is_train is {value!r}. Pass True or False; under jit, name it in static_argnames."
        )
    return bool(value)


def _are_ndarrays(arrays: tuple[Any, ...]) -> bool:
    return bool(arrays) and type(arrays[0]) is NDArray and all(type(x) is NDArray for x in arrays)


def _read(arrays: tuple[Any, ...], on_host: bool) -> tuple[tuple[Any, ...], tuple[ArrayType, ...]]:
    """The arrays without NDArray's wrapping, and the types in which they will reach the class."""
    arrays = tuple([x._data if isinstance(x, NDArray) else x for x in arrays])
    typed = arrays if on_host else map(_type_of, arrays)
    return arrays, tuple([(x.shape, x.dtype) for x in typed])


def _type_of(x: Any) -> Any:
    try:
        return jax.typeof(x)
    except TypeError:
        raise TypeError(
            f"got a {type(x).__name__} for an array. Pass dense JAX or NumPy arrays, each as an "
            "argument of its own; sparse storage is out of scope."
        ) from None


def _as_string(word: str, value: Any) -> str:
    if isinstance(value, jax.Array | NDArray):
        raise TypeError(
            f"the keyword `{word}` is an array, but keywords reach the class as strings. "
            "Pass arrays by position, and Python values by keyword."
        )
    return str(value)


def _without_gradient(arrays: Sequence[Any]) -> list[Any]:
    return [jax.lax.stop_gradient(x) if isinstance(x, jax.core.Tracer) else x for x in arrays]
