"""Max and average pooling.

Each is a primitive, so that its form is chosen when the platform is known. The sum is linear. The
maximum's derivative is a linear map too, which moves each window's entry at the maximum.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core
from jax.interpreters import ad, batching
from jax.typing import ArrayLike

from jaxops._core.platforms import lower_by_platform, run_compiled
from jaxops._core.primitive import vary_alike
from jaxops._ops import arrays
from jaxops._ops.windows import pooling_cpu as cpu
from jaxops._ops.windows.pooling_cpu import Window

PaddingLike = str | Sequence[tuple[int, int]]

max_p, sum_p, route_p = (
    core.Primitive(f"jaxops_{name}") for name in ("max_pool", "sum_pool", "route")
)


def max_pool(
    inputs: ArrayLike,
    window_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    padding: PaddingLike = "VALID",
) -> Array:
    """The maximum of each window, as `flax.linen.max_pool` gives it.

    A tie's gradient goes to the first maximum. A window with a NaN gives NaN.

    Args:
        inputs: Any batch axes, then one axis for each of `window_shape`, then channels.
        strides: By default 1 along each axis.
        padding: `"VALID"`, `"SAME"`, `"SAME_LOWER"`, or a `(low, high)` pair for each axis.
    """
    x = arrays.as_array("max_pool", "inputs", inputs)
    window = _window("max_pool", x.shape, window_shape, strides, padding)
    return max_p.bind(x, window=window) if arrays.is_float(x) else _maximum(x, window=window)


def avg_pool(
    inputs: ArrayLike,
    window_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    padding: PaddingLike = "VALID",
    count_include_pad: bool = True,
) -> Array:
    """The mean of each window, as `flax.linen.avg_pool` gives it. The arguments are `max_pool`'s.

    Args:
        count_include_pad: Divide by the window's whole size, even where it overlaps the padding.
    """
    x = arrays.as_array("avg_pool", "inputs", inputs, real=False)
    window = _window("avg_pool", x.shape, window_shape, strides, padding)
    return _average(x, window, bool(count_include_pad))


@jax.jit(static_argnums=(1, 2))
def _average(x: Array, window: Window, count_include_pad: bool) -> Array:
    x = arrays.as_float(x)
    wide = arrays.widen(x)
    sums = sum_p.bind(wide, window=window, source=None)
    if count_include_pad or not any(map(any, window.padding)):
        return arrays.convert(sums / math.prod(window.sizes), x.dtype)
    counts = np.ones([1] * x.ndim)
    for axis, (width, stride, (low, _)) in enumerate(zip(*window, strict=True)):
        if any(window.padding[axis]):
            starts = np.arange(sums.shape[axis]) * stride - low
            inside = np.clip(starts + width, 0, x.shape[axis]) - np.clip(starts, 0, x.shape[axis])
            counts = counts * inside.reshape(-1, *[1] * (x.ndim - axis - 1))
        else:
            counts = counts * width
    return arrays.convert(sums / counts.astype(sums.dtype), x.dtype)


def _window(op: str, shape: Any, window_shape: Any, strides: Any, padding: Any) -> Window:
    def positive(name: str, values: Any) -> tuple[int, ...]:
        try:
            sizes = tuple(map(operator.index, values))
        except TypeError:
            sizes = ()
        if not sizes or min(sizes) < 1:
            raise ValueError(
                f"{op}: `{name}` is {values!r}. Pass positive integers, such as (2, 2)."
            )
        return sizes

    sizes = positive("window_shape", window_shape)
    strides = (1,) * len(sizes) if strides is None else positive("strides", strides)
    if len(strides) != len(sizes) or len(shape) <= len(sizes):
        raise ValueError(
            f"{op}: `window_shape` is {sizes}, `strides` {strides} and the input's shape {shape}. "
            "The input needs an axis for each entry of both, and then one for channels."
        )
    if isinstance(padding, str):
        padding = lax.padtype_to_pads(shape[-len(sizes) - 1 : -1], sizes, strides, padding)
    elif np.shape(padding) != (len(sizes), 2):
        raise ValueError(
            f"{op}: `padding` is {padding!r}. "
            f"Pass 'VALID', 'SAME', or {len(sizes)} (low, high) pairs."
        )
    batch = len(shape) - len(sizes) - 1
    pairs = [(operator.index(low), operator.index(high)) for low, high in padding]
    return Window(
        (*[1] * batch, *sizes, 1), (*[1] * batch, *strides, 1), (*[(0, 0)] * batch, *pairs, (0, 0))
    )


# XLA's own forms. They also give the results' types.


def _maximum(x: Array, *, window: Window) -> Array:
    is_integer = jnp.issubdtype(x.dtype, jnp.integer)
    least = jnp.iinfo(x.dtype).min if is_integer else -np.inf if arrays.is_float(x) else False
    return lax.reduce_window(x, np.array(least, x.dtype), lax.max, *window)


def _sum(x: Array, *, window: Window, source: Any) -> Array:
    """With `source`, the transpose of the sum of an array of that type."""

    def forward(x: Array) -> Array:
        wide = arrays.widen(x)
        return arrays.convert(
            lax.reduce_window(wide, np.zeros((), wide.dtype), lax.add, *window), x.dtype
        )

    return forward(x) if source is None else jax.linear_transpose(forward, source)(x)[0]


def _route(x: Array, vector: Array, *, window: Window, to_input: bool) -> Array:
    def maximum(x: Array) -> Array:
        return _maximum(x, window=window)

    return jax.vjp(maximum, x)[1](vector)[0] if to_input else jax.jvp(maximum, [x], [vector])[1]


def _result_type(portable: Callable[..., Array], *avals: Any, **params: Any) -> Any:
    return jax.make_jaxpr(lambda *xs: portable(*xs, **params))(*avals).out_avals[0]


def _pooled_type(x: Any, window: Window) -> Any:
    return _result_type(_sum, x, window=window, source=None)


def _register(primitive: core.Primitive, portable: Any, tuned: Any, result_type: Any) -> None:
    """`tuned` gets and gives float32 for half precision."""

    def widened(*operands: Array, **params: Any) -> Array:
        return arrays.convert(tuned(*map(arrays.widen, operands), **params), operands[-1].dtype)

    def choose(x: Any, *_: Any, on_one_device: bool, window: Window, **params: Any) -> Any:
        if primitive is max_p and cpu.fuses(window):
            return portable
        x = params.get("source") or x
        suits = on_one_device and cpu.suits(x, _pooled_type(x, window), window)
        return widened if suits else portable

    def batch(axis: Any, operands: Any, dims: Any, *, window: Window, **params: Any) -> Any:
        if all(dim is None for dim in dims):
            return primitive.bind(*operands, window=window, **params), None
        operands = [
            batching.bdim_at_front(x, dim, axis.size, axis.explicit_mesh_axis)
            for x, dim in zip(operands, dims, strict=True)
        ]
        if params.get("source") is not None:
            source = core.unmapped_aval(axis.size, 0, params["source"], axis.explicit_mesh_axis)
            params["source"] = source
        window = Window((1, *window.sizes), (1, *window.strides), ((0, 0), *window.padding))
        return primitive.bind(*vary_alike(operands), window=window, **params), 0

    primitive.def_impl(run_compiled(primitive))
    primitive.def_abstract_eval(result_type)
    batching.fancy_primitive_batchers[primitive] = batch
    lower_by_platform(primitive, portable, choose)


def _tuned_sum(x: Array, *, window: Window, source: Any) -> Array:
    return cpu.total(x, window) if source is None else cpu.total_transposed(x, window, source.shape)


def _tuned_route(x: Array, vector: Array, *, window: Window, to_input: bool) -> Array:
    return (cpu.to_maximum if to_input else cpu.at_maximum)(x, vector, window)


def _transpose_sum(cotangent: Any, x: Any, *, window: Window, source: Any) -> list[Array]:
    other = x.aval.to_tangent_aval() if source is None else None
    return [sum_p.bind(cotangent, window=window, source=other)]


def _transpose_route(cotangent: Any, x: Array, _: Any, *, window: Window, to_input: bool) -> Any:
    if isinstance(cotangent, ad.Zero):
        return None, None
    return None, route_p.bind(x, cotangent, window=window, to_input=not to_input)


_register(max_p, _maximum, cpu.maximum, lambda x, window: _pooled_type(x, window))
_register(sum_p, _sum, _tuned_sum, lambda x, window, source: source or _pooled_type(x, window))
_register(
    route_p,
    _route,
    _tuned_route,
    lambda x, _, window, to_input: x if to_input else _pooled_type(x, window),
)
ad.defjvp(max_p, lambda tangent, x, window: route_p.bind(x, tangent, window=window, to_input=False))
ad.deflinear2(sum_p, _transpose_sum)
ad.defjvp(route_p, None, lambda tangent, x, _, **params: route_p.bind(x, tangent, **params))
ad.primitive_transposes[route_p] = _transpose_route
