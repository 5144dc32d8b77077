"""`accelerate`, and the convolutions that it makes of JAX's own."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core
from jax.extend.core import primitives
from jax.typing import DTypeLike

from jaxops._core import jaxprs
from jaxops._core.linear import replaced
from jaxops._ops import arrays
from jaxops._ops.windows import convolution, flax_state, pooling
from jaxops._ops.windows.pooling_cpu import Window

_POOLING: dict[Any, tuple[Any, dict[str, Any]]] = {
    primitives.reduce_window_max_p: (pooling.max_p, {}),
    primitives.reduce_window_sum_p: (pooling.sum_p, {"source": None}),
    # The derivatives of max pooling, where those have been taken already.
    primitives.select_and_gather_add_p: (pooling.route_p, {"to_input": False}),
    primitives.select_and_scatter_add_p: (pooling.route_p, {"to_input": True}),
}

_rewritten: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
"""`None` where nothing is replaced. JAX finds a compiled program by its jaxpr's identity."""


def accelerate[F: Callable[..., Any]](fn: F) -> F:
    """`fn`, with JAX's convolutions and pooling replaced by those of jaxops.

    Use it as `jax.grad(jaxops.accelerate(loss))`. It reaches inside jit, scan, while, cond,
    checkpoint, vmap, shard_map and custom derivatives, and leaves all else as it is. Arguments and
    results may be any pytrees, and a Flax NNX module among them keeps its updates. `fn` is traced,
    as under `jax.jit`, so its Python code cannot branch on the value of an array.
    """
    if not callable(fn):
        raise TypeError(f"accelerate takes a function, such as a model or its loss, not {fn!r}.")

    @functools.wraps(fn, updated=())
    def accelerated(*args: Any, **kwargs: Any) -> Any:
        return flax_state.keeping_updates(_run, fn, args, kwargs)

    return cast(F, accelerated)


def _run(thunk: Callable[[], Any]) -> Any:
    """`thunk()`, accelerated. What it closes over stays as it is, whether or not it is an array."""
    found: list[Any] = []

    def traced() -> list[Any]:
        leaves, tree = jax.tree.flatten(thunk())
        places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, jax.core.Tracer)]
        # No tracer may outlive its trace.
        found.extend([tree, replaced(leaves, places, [None] * len(places)), places])
        return [leaves[i] for i in places]

    program = jax.make_jaxpr(traced)()
    tree, leaves, places = found
    results = core.jaxpr_as_fun(_rewrite(program))()
    # A constant comes back as a Python scalar or a NumPy array.
    results = [x if isinstance(x, jax.Array) else jnp.asarray(x) for x in results]
    return tree.unflatten(replaced(leaves, places, results))


def _rewrite(jaxpr: Any) -> Any:
    if jaxpr not in _rewritten:
        new = jaxprs.with_equations(jaxpr, _replace)
        _rewritten[jaxpr] = None if new is jaxpr else new
    return _rewritten[jaxpr] or jaxpr


def _replace(equation: Any) -> Any:
    primitive, params = equation.primitive, equation.params
    if primitive is primitives.conv_general_dilated_p:
        ours = convolution.from_equation(equation)
        return (
            equation.replace(primitive=convolution.convolution_p, params=ours) if ours else equation
        )
    if primitive not in _POOLING:
        new = jaxprs.with_inner_programs(equation, _rewrite, _run)
        if new is not equation and primitive is primitives.remat_p and params["policy"]:
            return new.replace(params={**new.params, "policy": _Policy(params["policy"])})
        return new
    window = _window(equation)
    if window is None or params.get("select_prim", lax.ge_p) is not lax.ge_p:
        return equation
    primitive, params = _POOLING[primitive]
    # Where there are two operands, JAX has the pooled array second.
    return equation.replace(
        primitive=primitive, params={"window": window, **params}, invars=equation.invars[::-1]
    )


@dataclasses.dataclass(frozen=True)
class _Policy:
    """A checkpoint's policy, such as `dots_saveable`, which sees our convolution as JAX's."""

    original: Callable[..., Any]

    def __call__(self, primitive: Any, /, *avals: Any, **params: Any) -> Any:
        if primitive is convolution.convolution_p:
            primitive, params = primitives.conv_general_dilated_p, dict(params["of"].options)
        return self.original(primitive, *avals, **params)


def _window(equation: Any) -> Window | None:
    params, dtype = equation.params, equation.invars[0].aval.dtype
    dilations = (*params.get("base_dilation", ()), *params.get("window_dilation", ()))
    if max(dilations, default=1) > 1 or not jnp.issubdtype(dtype, jnp.floating):
        return None
    sizes, strides = (tuple(params[name]) for name in ("window_dimensions", "window_strides"))
    return Window(sizes, strides, tuple(map(tuple, params["padding"]))) if sizes else None


def conv_general_dilated(
    lhs: Array,
    rhs: Array,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Any = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
) -> Array:
    """`jax.lax.conv_general_dilated`, with the same arguments, results and errors.

    On a CPU, depthwise, grouped, transposed and 3-D convolutions, and any convolution's gradient in
    a loop, take forms that are many times faster. Other platforms get XLA's own.
    """
    options = (window_strides, padding, lhs_dilation, rhs_dilation, dimension_numbers)
    groups = (feature_group_count, batch_group_count)
    rest = (*options, *groups, precision, preferred_element_type, out_sharding)
    return _convolve(lax.conv_general_dilated, lhs, rhs, rest)


def conv_transpose(
    lhs: Array,
    rhs: Array,
    strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Any = None,
    transpose_kernel: bool = False,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    use_consistent_padding: bool = False,
) -> Array:
    """`jax.lax.conv_transpose`, with the same arguments, results and errors."""
    options = (strides, padding, rhs_dilation, dimension_numbers, transpose_kernel)
    rest = (*options, precision, preferred_element_type, use_consistent_padding)
    return _convolve(lax.conv_transpose, lhs, rhs, rest)


def _convolve(original: Callable[..., Array], lhs: Any, rhs: Any, rest: tuple[Any, ...]) -> Array:
    pairs = ("lhs", lhs), ("rhs", rhs)
    operands = [arrays.as_array(original.__name__, name, x, real=False) for name, x in pairs]
    return _compiled(original, _hashable(rest), *operands)


def _hashable(value: Any) -> Any:
    if getattr(value, "ndim", None) is not None and not isinstance(value, type):
        value = value.tolist()
    return tuple(map(_hashable, value)) if type(value) in (list, tuple) else value


@jax.jit(static_argnums=(0, 1))
def _compiled(
    original: Callable[..., Array], rest: tuple[Any, ...], lhs: Array, rhs: Array
) -> Array:
    return _run(lambda: original(lhs, rhs, *rest))
