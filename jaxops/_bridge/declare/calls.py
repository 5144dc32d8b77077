"""From the arguments of a call of an op to its plan, and from the plan's results back."""

import functools
from collections.abc import Mapping, Sequence
from inspect import Parameter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from jaxops._bridge.backends.eager import EagerCall
from jaxops._bridge.declare import captured
from jaxops._bridge.declare.definition import Definition, naming
from jaxops._bridge.declare.parameters import parameters_of
from jaxops._bridge.objects import PrivateState
from jaxops._bridge.plan import Layout, Plan, StaticLeaf
from jaxops._bridge.statics import NO_STATICS, Statics, is_plain, key_of
from jaxops._bridge.trace import sharding
from jaxops._bridge.trace.primitive import eager_call, host_call_p
from jaxops._core import jax_internals
from jaxops._core.dtypes import is_key
from jaxops._core.primitive import vary_alike

_flatten = jax.tree_util.default_registry.flatten


class Calls(PrivateState):
    """Applies one op. It remembers the plans for the types of arguments that it has had."""

    def __init__(self, op: Definition) -> None:
        self._op = op
        self._cell = functools.lru_cache(256)(lambda *key: [])
        signature, infer = op.options.signature, op.options.infer
        parameters = parameters_of(infer) if infer else ()
        self._all_shape = any(p.kind is Parameter.VAR_KEYWORD for p in parameters)
        sizes = {dim for core in signature.results for dim in core} if signature else set()
        self._shaping = sizes | {p.name for p in parameters}
        """The names of the static parameters on which the results' shapes may depend."""

    def _read(self, args: tuple[Any, ...], kwargs: Mapping[str, Any], may_be_traced: bool) -> Any:
        """A call's plan, its eager form, its arrays, their types, and its statics."""
        op = self._op
        try:
            inputs, omitted, values = op.interface.split(args, kwargs)
            for name, value in values.items():
                if isinstance(value, jax.Array):
                    raise captured.not_static(name)
            leaves, tree = _flatten(inputs)
            try:
                avals = jax_internals.types_of(leaves)
            except TypeError:
                leaves, tree, values = _without_static_leaves(leaves, tree, values)
                avals = jax_internals.types_of(leaves)
            if may_be_traced and not op.is_slow_to_search:
                op.refuse_tracers(values)
            plan, eager = self._plan(tree, avals, omitted, values)
        except (TypeError, ValueError):
            with naming(op.name):
                raise
        return plan, eager, leaves, avals, Statics(values) if values else NO_STATICS

    def operands(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> tuple[Plan, Any, Statics]:
        plan, _, leaves, avals, statics = self._read(args, kwargs, may_be_traced=False)
        return plan, _as_operands(plan.layout, leaves, avals), statics

    def apply(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        op, is_eager = self._op, jax_internals.is_eager()
        plan, eager, leaves, avals, statics = self._read(args, kwargs, not is_eager)
        layout = plan.layout
        if eager is not None and is_eager:
            return layout.out_tree.unflatten(eager(leaves, statics))
        bind = functools.partial(host_call_p, op=op, plan=plan, statics=statics)
        if eager is not None:
            return layout.out_tree.unflatten(bind(*leaves))
        results = bind(*_as_operands(layout, leaves, avals))
        if layout.shaped_as is not None:
            like = avals[layout.shaped_as].sharding
            if sharding.is_explicit(like.mesh):
                results = [sharding.shard_as(result, like) for result in results]
        return layout.out_tree.unflatten(results)

    def _may_shape(self, name: str | int) -> bool:
        if isinstance(name, int):  # `infer` gets a static leaf in its place.
            return self._op.options.infer is not None
        return self._all_shape or name in self._shaping

    def _plan(
        self, tree: PyTreeDef, avals: Any, omitted: tuple[int, ...], statics: dict[Any, Any]
    ) -> tuple[Plan, EagerCall | None]:
        """The forward plan and, if the inputs are its operands as they stand, its eager form."""
        op, layout = self._op, None
        shaping = [value for name, value in statics.items() if self._may_shape(name)]
        if all(map(is_plain, shaping)):
            key: Any = tuple(map(key_of, shaping))
        else:  # A cache would keep the object alive, and would not see it change.
            key = layout = op.find_layout(tree, avals, omitted, statics)
        cell = self._cell(tree, avals, omitted, tuple(statics), key, jax.enable_x64.value)
        if not cell:
            layout = layout or op.find_layout(tree, avals, omitted, statics)
            looped = (not op.options.vectorized,) * layout.batch_rank
            plan, shapes = op.plan_forward(layout, looped), [a.shape for a in avals]
            cell.append((plan, eager_call(op, plan, shapes) if _are_ready(layout, avals) else None))
        return cell[0]


def _without_static_leaves(
    leaves: Sequence[Any], tree: PyTreeDef, values: dict[Any, Any]
) -> tuple[list[Any], PyTreeDef, dict[Any, Any]]:
    """Move the leaves that are no numbers to the static values, under their positions."""
    others = {i: leaf for i, leaf in enumerate(leaves) if not _is_numeric(leaf)}
    marked = [StaticLeaf(i) if i in others else leaf for i, leaf in enumerate(leaves)]
    arrays, tree = _flatten(tree.unflatten(marked))
    return arrays, tree, {**values, **others}


def _is_numeric(leaf: Any) -> bool:
    try:
        jax.typeof(leaf)
    except TypeError:
        if hasattr(leaf, "__array__") and not isinstance(leaf, np.ndarray | np.generic):
            raise TypeError(  # As a static value, it would not broadcast or have a gradient.
                f"an input is a {type(leaf).__name__}, which JAX cannot trace. Convert it with "
                "np.asarray or, to pass it as it is, name its parameter in `static_argnames`."
            ) from None
        return False
    return True


def _are_ready(layout: Layout, avals: Sequence[Any]) -> bool:
    """Whether `_as_operands` would leave the inputs as they are."""
    return all(
        aval.sharding.mesh.empty
        and not aval.manual_axis_type.varying
        and aval.ndim == layout.batch_rank + len(spec.shape)
        and not is_key(aval.dtype)
        for aval, spec in zip(avals, layout.inputs, strict=True)
    )


def _as_operands(layout: Layout, leaves: Sequence[Any], avals: Sequence[Any]) -> list[Any]:
    operands = []
    for leaf, aval, spec in zip(leaves, avals, layout.inputs, strict=True):
        leaf = jax.random.key_data(leaf) if is_key(aval.dtype) else leaf
        missing = layout.batch_rank + len(spec.shape) - jnp.ndim(leaf)
        operands.append(jnp.expand_dims(leaf, range(missing)) if missing else leaf)
    return sharding.align(vary_alike(operands), layout.batch_rank)
