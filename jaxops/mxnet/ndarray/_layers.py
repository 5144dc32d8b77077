"""MXNet's names and defaults for jaxops' operators. They take JAX arrays as well as NDArrays."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

import jaxops
from jaxops._core.jax_internals import private_cpu_device
from jaxops.mxnet._surface import check_choice, defined_in
from jaxops.mxnet.ndarray._array import NDArray
from jaxops.mxnet.ndarray._function import deliver

_ACTIVATIONS = {
    "log_sigmoid": jaxops.log_sigmoid,
    "mish": jaxops.mish,
    "relu": jaxops.relu,
    "sigmoid": jaxops.sigmoid,
    "softrelu": jaxops.softplus,
    "softsign": jaxops.softsign,
    "tanh": jaxops.tanh,
}


def pad(
    data: Any,
    mode: str,
    pad_width: Sequence[int],
    constant_value: float = 0,
    out: NDArray | None = None,
    name: str | None = None,
) -> Any:
    """`jaxops.pad`, in mode `constant`, `edge` or `reflect`.

    `pad_width` is flat: before and after axis 0, before and after axis 1, and so on.
    """
    check_choice("pad", "mode", mode, ("constant", "edge", "reflect"))
    rank = data.ndim if isinstance(data, NDArray) else np.ndim(data)
    if np.shape(pad_width) != (2 * rank,):
        raise ValueError(
            f"nd.pad got pad_width={pad_width!r} for {rank} axes. "
            f"Pass {2 * rank} integers in one flat tuple: before and after each axis."
        )
    pairs = tuple(zip(pad_width[::2], pad_width[1::2], strict=True))
    options: Any = {"mode": mode, "constant_values": constant_value if mode == "constant" else 0}
    return _apply(functools.partial(jaxops.pad, pad_width=pairs, **options), data, out=out)


def Activation(
    data: Any, act_type: str, out: NDArray | None = None, name: str | None = None
) -> Any:
    """One of `relu`, `sigmoid`, `tanh`, `softrelu`, `softsign`, `log_sigmoid` and `mish`."""
    check_choice("Activation", "act_type", act_type, _ACTIVATIONS)
    return _apply(_ACTIVATIONS[act_type], data, out=out)


def LeakyReLU(
    data: Any,
    gamma: Any = None,
    act_type: str = "leaky",
    slope: float = 0.25,
    lower_bound: float = 0.125,
    upper_bound: float = 0.334,
    out: NDArray | None = None,
    name: str | None = None,
) -> Any:
    """One of `leaky` and `elu` with `slope`, `prelu` with `gamma`, `selu` and the exact `gelu`.

    The bounds belong to `rrelu`, which is random and is not supported.
    """
    check_choice("LeakyReLU", "act_type", act_type, ("elu", "gelu", "leaky", "prelu", "selu"))
    if (gamma is None) == (act_type == "prelu"):
        raise TypeError(
            f"nd.LeakyReLU got act_type={act_type!r} {'without' if gamma is None else 'with'} "
            "gamma. Pass gamma for 'prelu', and only for it."
        )
    if act_type == "prelu":
        return _apply(_prelu, data, gamma, out=out)
    if act_type == "selu":
        return _apply(jaxops.selu, data, out=out)
    if act_type == "gelu":
        return _apply(functools.partial(jaxops.gelu, approximate=False), data, out=out)
    return _apply(jaxops.elu if act_type == "elu" else jaxops.leaky_relu, data, slope, out=out)


def _prelu(x: Any, gamma: Any) -> jax.Array:
    if np.ndim(gamma) > 1:
        return jaxops.leaky_relu(x, gamma)
    return jaxops.prelu(x, gamma, axis=1 if np.ndim(x) > 1 else 0)


def _apply(op: Callable[..., Any], data: Any, *rest: Any, out: NDArray | None) -> Any:
    """`op` of the arguments, as the kind of array that `data` is."""
    others = [x._data if isinstance(x, NDArray) else x for x in rest]
    if not isinstance(data, NDArray):
        if out is not None:
            raise TypeError("`out` is for NDArrays; a JAX array cannot change. Use the result.")
        return op(data, *others)
    # An NDArray holds 64 bits whatever JAX's setting, and its device may be waiting for this call.
    host = private_cpu_device("NDArray") or jax.local_devices(backend="cpu")[0]
    with jax.enable_x64(True), jax.default_device(host), jax.ensure_compile_time_eval():
        return deliver(op(data._data, *others), out)


Pad = NDArray.pad = pad  # type: ignore[attr-defined]

__all__ = defined_in(globals())
