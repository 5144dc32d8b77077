"""Reading what user code returned, and checking it against what the op declares."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from jaxops._bridge.plan import Layout, Plan, Shape, Spec

Reader = Callable[[Any], Sequence[Any]]

_KINDS: tuple[Any, ...] = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)


def kind_of(dtype: Any) -> int | None:
    """Rank among bool, integer, float and complex. A cast to a lower kind loses information."""
    if dtype.kind in "biufc":
        return "b.fc".find(dtype.kind) if dtype.kind in "bfc" else 1
    return next((rank for rank, kind in enumerate(_KINDS) if jnp.issubdtype(dtype, kind)), None)


class Expected:
    """What one result must be."""

    def __init__(self, plan: Plan, spec: Spec, batch: Shape = ()) -> None:
        self.shape, self.dtype = (*batch, *spec.shape), spec.dtype
        self._is_forward, self._batch, self._advice = plan.is_forward, batch, plan.returns.advice
        self._subject = f"{plan.where}: {plan.returns.noun}{spec.label}"

    def on_host(self, value: Any) -> np.ndarray:
        """`value` as a NumPy array that can be assigned to the result without loss or broadcast."""
        array = self._converted(value, np.asarray)
        narrows = array.dtype != self.dtype and kind_of(self.dtype) == 1 and array.size
        if narrows and not np.can_cast(array.dtype, self.dtype):
            limits, low, high = jnp.iinfo(self.dtype), int(array.min()), int(array.max())
            if low < limits.min or high > limits.max:
                raise OverflowError(
                    f"{self._subject} holds {low if low < limits.min else high}, which does not "
                    f"fit {self.dtype}. Declare a wider `out_dtype`; 64 bits need jax_enable_x64."
                )
        return array

    def traced(self, value: Any) -> jnp.ndarray:
        return self._converted(value, jnp.asarray).astype(self.dtype)

    def _converted(self, value: Any, asarray: Any) -> Any:
        if value is None:
            remedy = "Return it." if self._is_forward else "It is needed: return an array."
            raise TypeError(f"{self._subject} is None. {remedy}")
        if isinstance(value, np.ma.MaskedArray):
            raise TypeError(f"{self._subject} has a mask, which would be lost. Use `.filled()`.")
        try:
            array = asarray(value)
        except ValueError as error:
            raise ValueError(f"{self._subject} is not a rectangular array: {error}") from None
        kind, declared = kind_of(array.dtype), kind_of(self.dtype)
        if kind is None or declared is None:
            raise TypeError(
                f"{self._subject} is a {type(value).__name__} that NumPy reads as {array.dtype}. "
                "Return a dense array of numbers that fit 64 bits."
            )
        if array.shape != self.shape:
            raise ValueError(
                f"{self._subject} has shape {array.shape}, not {self.shape}. {self._shape_remedy()}"
            )
        if kind > declared and array.size:
            remedy = "Declare it with `out_dtype`, or convert it."
            raise TypeError(
                f"{self._subject} has dtype {array.dtype}, which {self.dtype} cannot hold. "
                + (remedy if self._is_forward else "Return its real part.")
            )
        return array

    def _shape_remedy(self) -> str:
        if self._batch:
            return f"A vectorized op returns the full batch, {self._batch}, for shared inputs too."
        return self._advice


def returned_tree(plan: Plan) -> PyTreeDef:
    """The structure of what user code returns, or is given as `out`."""
    tree = plan.returns.tree
    return tree.compose(gradient_tree(plan.layout)) if plan.returns.per_input else tree


def gradient_tree(layout: Layout) -> PyTreeDef:
    """The structure of one gradient for each input. A single one is bare."""
    trees = layout.in_tree.children()
    return trees[0] if len(trees) == 1 else layout.in_tree


def reader(plan: Plan) -> Reader:
    """A function from what user code returned to one value, or `None`, for each of its arrays."""
    returns, layout = plan.returns, plan.layout
    if returns.per_input:
        read_tree = _tree_reader(returns.tree, _gradient_reader(layout), len(layout.inputs))
    else:
        read_tree = _tree_reader(returns.tree)

    def read(result: Any) -> Sequence[Any]:
        try:
            return read_tree(result)
        except ValueError:
            pass
        raise ValueError(_wrong_structure(plan, result))

    return read


def _gradient_reader(layout: Layout) -> Reader:
    count, fewest = len(layout.in_tree.children()), layout.given
    statics = [position for position in layout.static_positions if position < fewest]
    as_declared, as_inputs = _tree_reader(gradient_tree(layout)), _tree_reader(layout.in_tree)

    def as_sequence(result: Any) -> Sequence[Any]:
        """One gradient may come in a tuple, and omitted or static arguments need none."""
        gradients = result if type(result) in (tuple, list) else (result,)
        if statics and len(gradients) < fewest:
            gradients = list(gradients)
            for position in statics:
                gradients.insert(position, None)
        if not fewest <= len(gradients) <= count:
            raise ValueError
        return as_inputs((*gradients, *[None] * (count - len(gradients))))

    def read(result: Any) -> Sequence[Any]:
        is_wrapped = count == 1 and type(result) is tuple
        first, second = (as_sequence, as_declared) if is_wrapped else (as_declared, as_sequence)
        try:
            return first(result)
        except ValueError:
            return second(result)

    return read


def _read_leaf(value: Any) -> Sequence[Any]:
    if type(value) is tuple:
        raise ValueError
    return (value,)


def _tree_reader(tree: PyTreeDef, read_leaf: Reader = _read_leaf, width: int = 1) -> Reader:
    """Like `flatten_up_to`, but a list will do for a tuple, and `None` for a whole subtree.

    `read_leaf` gives `width` values for each leaf.
    """
    node = tree.node_data()
    if node is None:
        return read_leaf
    parts = [_tree_reader(child, read_leaf, width) for child in tree.children()]
    nothing = (None,) * (tree.num_leaves * width)
    is_sequence = issubclass(node[0], tuple | list)

    def read(value: Any) -> Sequence[Any]:
        if value is None or not nothing:
            return nothing
        if not (is_sequence and isinstance(value, tuple | list)):
            root = value
            value, level = jax.tree.flatten(root, is_leaf=lambda x: x is not root)
            if level.node_data() != node:  # type: ignore[attr-defined]
                raise ValueError
        return [leaf for part, item in zip(parts, value, strict=True) for leaf in part(item)]

    return read


def _wrong_structure(plan: Plan, result: Any) -> str:
    expected = returned_tree(plan).unflatten(
        spec.label.replace("`", "") for spec in plan.returns.specs
    )
    if isinstance(result, tuple | list):
        found = f"a {type(result).__name__} of {len(result)}"
    elif isinstance(result, dict):
        found = f"a dict with the keys {list(result)}"
    else:
        found = f"one {type(result).__name__}"
    if plan.returns.per_input:
        return (
            f"{plan.where}: returned {found}, but the inputs are {expected!r}. Return one "
            "for each input, in the same structure, with None for any that is not needed."
        )
    return (
        f"{plan.where}: returned {found}, but the op declares {expected!r}. Return that structure, "
        "or declare the results with `signature`, `out_dtype` or `infer`."
    )
