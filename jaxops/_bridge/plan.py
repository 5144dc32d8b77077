"""Plain data about one call to the host. Every stage of the bridge reads it."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

Shape = tuple[int, ...]


class Spec(NamedTuple):
    """One array of an unbatched call."""

    shape: Shape
    dtype: np.dtype
    label: str

    @property
    def differentiable(self) -> bool:
        return self.dtype.kind in "fc" or jnp.issubdtype(self.dtype, jnp.inexact)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class StaticLeaf:
    """Stands for a leaf that is no number. The call's statics have that under `key`."""

    key: int


def with_static_leaves(tree: Any, values: Mapping[Any, Any]) -> Any:
    def is_static(leaf: Any) -> bool:
        return isinstance(leaf, StaticLeaf)

    return jax.tree.map(lambda x: values[x.key] if is_static(x) else x, tree, is_leaf=is_static)


@dataclasses.dataclass(frozen=True)
class Layout:
    """The structure, shapes and dtypes of an op's inputs and outputs, in one call."""

    in_tree: PyTreeDef
    inputs: tuple[Spec, ...]
    out_tree: PyTreeDef
    outputs: tuple[Spec, ...]
    batch_rank: int
    """How many leading axes a signature broadcasts."""
    shaped_as: int | None
    """The input whose shape the outputs take by default."""
    omitted: tuple[int, ...]
    """The positional parameters left to defaults that are not data. They hold no array."""
    static_names: tuple[str, ...]
    with_statics: PyTreeDef
    """`in_tree`, with a `StaticLeaf` for each leaf that is no number, where that has `None`."""
    jacobian_of: "tuple[Layout, tuple[int, ...]] | None" = None
    """For a Jacobian as an op, the layout of its function and the inputs that have a block."""

    @property
    def static_positions(self) -> list[int]:
        """The positional arguments that are static as a whole."""
        nodes = [child.node_data() for child in self.with_statics.children()]
        return [i for i, node in enumerate(nodes) if node and node[0] is StaticLeaf]

    @property
    def given(self) -> int:
        """How many positional arguments there are, without omitted or static ones at the end."""
        positions = {*range(len(self.in_tree.children()))} - {*self.omitted, *self.static_positions}
        return 1 + max(positions, default=0)

    @property
    def smooth(self) -> list[int]:
        """The outputs that have derivatives."""
        return [i for i, spec in enumerate(self.outputs) if spec.differentiable]


def leaves_of_children(tree: PyTreeDef) -> list[range]:
    """For each child of a tree, the positions of its leaves among the tree's."""
    ends = [0, *itertools.accumulate(child.num_leaves for child in tree.children())]
    return list(itertools.starmap(range, itertools.pairwise(ends)))


@dataclasses.dataclass(frozen=True, eq=False)
class Rule:
    """A function of the user's: forward, or one that gives a derivative."""

    kind: str
    """Its name in messages."""
    fn: Callable[..., Any]
    parameters: tuple[Parameter, ...]
    provided: frozenset[str]
    """The names, such as `ctx` and `output`, by which it asks the bridge for things."""

    @property
    def is_method(self) -> bool:
        return bool(self.parameters) and self.parameters[0].name == "self"

    @property
    def is_numba(self) -> bool:
        return type(self.fn).__module__ == "numba.core.registry"


class Convention(NamedTuple):
    """The options that decide how user code is called."""

    vectorized: bool
    host_dtype: np.dtype | None
    zero_copy: bool
    nan_on: tuple[type[BaseException], ...]


class Slot(NamedTuple):
    """The role of an array in a call, and its position among the arrays of that role.

    A seed is a cotangent or a tangent, as the rule has it.
    """

    role: str
    position: int = 0


HANDLE = Slot("handle")
"""Names the state that a forward call saved."""
TAG = Slot("tag")
"""A constant among the residuals. Where it has been replaced, no forward call made the others."""
FAILED = Slot("failed")
"""Whether a forward call raised one of `nan_on`."""


class Operand(NamedTuple):
    slot: Slot
    spec: Spec
    is_vector: bool = False
    """Whether it is what a derivative is applied to, rather than something that forward left."""
    fills_batch: bool = False
    """Whether vectorized code gets it with the whole batch, even where it is shared."""


class Result(NamedTuple):
    slot: Slot
    """The role `returned` counts the arrays that user code returns."""
    spec: Spec
    summed: tuple[bool, ...]
    """For each batch axis, whether it is a sum along it, as a shared input's gradient is."""


class Argument(NamedTuple):
    """One argument of user code."""

    keyword: str | None
    source: Literal["operands", "mixed", "static", "constant", "ctx", "out", "input_shapes"]
    value: Any = None
    """The tree of the operands, among which `mixed` has static leaves; a name; or a constant."""
    slots: tuple[Slot, ...] = ()


class Returns(NamedTuple):
    """What user code returns: a tree of arrays or, if `per_input`, of an array for each input."""

    tree: PyTreeDef
    per_input: bool
    specs: tuple[Spec, ...]
    noun: str = ""
    """What comes before an array's label in a message, such as "the gradient of "."""
    advice: str = ""
    """What to do about a wrong shape."""


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """Every operand has the same number of leading batch axes, of size 1 where it is shared."""

    name: str
    rule: Rule
    layout: Layout
    convention: Convention
    arguments: tuple[Argument, ...] = dataclasses.field(compare=False)
    """They follow from the other fields, and may hold defaults that cannot be compared."""
    operands: tuple[Operand, ...]
    returns: Returns
    results: tuple[Result, ...]
    looped: tuple[bool, ...]
    """For each batch axis, whether the host loops over it. User code sees the others."""
    wanted: tuple[int, ...] = ()
    """The inputs being differentiated."""
    inner: "Plan | None" = None
    """The call that this one may make itself, as a rule runs forward again for its `ctx`."""
    compute: Callable[..., Any] | None = None
    """Builds one element's computation, where that is not a single call of `rule`."""
    keeps_state: bool = False
    """Whether what forward saves is known to be needed more than once."""
    tag: int = 0
    """What the operand `TAG` holds, where there is one."""
    may_mix_residuals: bool = False
    """Under `vmap`, two branches of a `cond` that call one op may get each other's residuals."""
    settings: tuple[Any, ...] = ()
    """Whatever else tells this call from another of the same rule."""

    def __repr__(self) -> str:
        return f"{self.name}.{self.rule.kind}"

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.rule, self.layout, self.operands, self.results, self.looped, self.wanted))

    @property
    def where(self) -> str:
        return f"custom op '{self.name}', {self.rule.kind} pass"

    @property
    def is_forward(self) -> bool:
        return self.rule.kind == "forward"

    @property
    def reads_ctx(self) -> bool:
        return not self.is_forward and "ctx" in self.rule.provided

    @property
    def arrays(self) -> list[Operand | Result]:
        """The operands and then the results, as a step takes them."""
        return [*self.operands, *self.results]

    def operand_index(self, slot: Slot) -> int | None:
        return next((i for i, x in enumerate(self.operands) if x.slot == slot), None)

    def result_index(self, slot: Slot) -> int | None:
        return next((i for i, y in enumerate(self.results) if y.slot == slot), None)

    def batch_shape(self, operand_shapes: Sequence[Shape]) -> Shape:
        axes = zip(*(shape[: len(self.looped)] for shape in operand_shapes), strict=True)
        return tuple(next((size for size in sizes if size != 1), 1) for sizes in axes)

    def result_shapes(self, operand_shapes: Sequence[Shape]) -> list[Shape]:
        batch = self.batch_shape(operand_shapes)
        return [
            (*(1 if s else size for size, s in zip(batch, y.summed, strict=True)), *y.spec.shape)
            for y in self.results
        ]


def on_host(dtype: np.dtype, host_dtype: np.dtype | None) -> np.dtype:
    """The dtype in which user code sees an array of `dtype`."""
    if host_dtype is None or not jnp.issubdtype(dtype, jnp.inexact):
        return dtype
    if dtype.kind == "c":
        return np.dtype(np.complex128 if host_dtype.itemsize >= 8 else np.complex64)
    return host_dtype
