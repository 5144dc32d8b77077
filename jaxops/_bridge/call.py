"""One crossing to the host: which code runs, on which operands, for which results."""

import dataclasses
import difflib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from inspect import Parameter
from typing import Any, Literal, NamedTuple, TypeVar

from jax.tree_util import PyTreeDef, treedef_tuple

from jaxops._bridge.definition import Definition
from jaxops._bridge.layout import Layout, Spec
from jaxops._bridge.parameters import Rule, unknown_name
from jaxops._bridge.saved import TICKET_DTYPE, TICKET_SHAPE
from jaxops._bridge.signature import Shape
from jaxops._bridge.statics import Statics

T = TypeVar("T")

_TICKET = Spec(TICKET_SHAPE, TICKET_DTYPE, "the ticket")


class Slot(NamedTuple):
    """Where an operand comes from. Seeds are cotangents or tangents, as the pass has it."""

    role: Literal["input", "output", "seed", "ticket"]
    position: int


class Argument(NamedTuple):
    """One argument of user code: a tree of operands, a constant, or something of the host's."""

    keyword: str | None
    source: Literal["operands", "constant", "ctx", "out", "input_shapes"]
    value: Any = None
    """The constant, or the tree of the operands."""
    slots: tuple[Slot, ...] = ()


@dataclasses.dataclass(frozen=True, repr=False)
class Call:
    """Every operand has the same number of leading batch axes, of size 1 where it is shared."""

    op: Definition
    rule: Rule
    layout: Layout
    statics: Statics
    looped: tuple[bool, ...]
    """For each batch axis, whether the host loops over it. User code sees the others."""
    wanted: tuple[int, ...] = ()
    """The inputs being differentiated."""
    summed: tuple[tuple[bool, ...], ...] = ()
    """For each gradient, the batch axes along which its input is shared."""
    gives_ticket: bool = False
    takes_ticket: bool = False

    def __repr__(self) -> str:
        return f"{self.op.name}.{self.rule.kind}"

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash(tuple(getattr(self, field.name) for field in dataclasses.fields(self)))

    def cached(self, key: Hashable, build: Callable[..., T], *args: Any) -> T:
        """`build(*args)`, remembered unless that would keep an object of the user's alive."""
        return self.op.cached((self, key), build, *args) if self.statics.plain else build(*args)

    @property
    def where(self) -> str:
        return f"custom op '{self.op.name}', {self.rule.kind} pass"

    @functools.cached_property
    def arguments(self) -> tuple[Argument, ...]:
        """What user code is called with, in the order of its parameters."""
        parameters = self.rule.parameters
        seeds = []
        if self.rule.kind != "forward":
            tree = self.layout.out_tree if self.rule.kind == "backward" else self.layout.in_tree
            seeds = [_operands(None, tree, "seed", range(tree.num_leaves))]
            parameters = parameters[1:]
        named = {p.name for p in parameters if p.kind is not Parameter.VAR_POSITIONAL}
        return (*seeds, *(a for p in parameters for a in self._arguments_for(p, named)))

    def _arguments_for(self, parameter: Parameter, named: set[str]) -> Iterator[Argument]:
        interface, layout, name = self.op.interface, self.layout, parameter.name
        keyword = name if parameter.kind is Parameter.KEYWORD_ONLY else None
        count = len(layout.in_tree.children())
        if parameter.kind is Parameter.VAR_POSITIONAL:
            for other in interface.input_names:
                if other not in named:
                    yield from (self._input(None, i) for i in interface.positions(other, count))
        elif parameter.kind is Parameter.VAR_KEYWORD:
            yield from (
                Argument(k, "constant", v) for k, v in self.statics.items() if k not in named
            )
        elif name in self.rule.provided:
            yield self._provided(keyword, name)
        elif name == interface.rest:
            start = len(interface.inputs)
            leaves = [i for span in self._spans[start:] for i in span]
            yield _operands(keyword, treedef_tuple(self._trees[start:]), "input", leaves)
        elif name in interface.input_names:
            yield self._input(keyword, interface.input_names.index(name))
        elif name in self.statics or parameter.default is not Parameter.empty:
            yield Argument(keyword, "constant", self.statics.get(name, parameter.default))
        else:
            known = [*interface.input_names, *self.statics, "output", "needs_grad", "input_shapes"]
            message = unknown_name(
                self.rule.kind, name, known, difflib.get_close_matches(name, known)
            )
            raise TypeError(f"custom op '{self.op.name}': {message}")

    @functools.cached_property
    def _trees(self) -> list[PyTreeDef]:
        return self.layout.in_tree.children()

    @functools.cached_property
    def _spans(self) -> list[range]:
        return self.layout.leaves_of_arguments()

    def _input(self, keyword: str | None, position: int) -> Argument:
        if position in self.layout.omitted:
            return Argument(keyword, "constant", self.op.interface.inputs[position].default)
        return _operands(keyword, self._trees[position], "input", self._spans[position])

    def _provided(self, keyword: str | None, name: Any) -> Argument:
        layout = self.layout
        if name == "output":
            return _operands(keyword, layout.out_tree, "output", range(len(layout.outputs)))
        if name == "needs_grad":
            wanted = set(self.wanted)
            flags = layout.in_tree.unflatten(i in wanted for i in range(len(layout.inputs)))
            return Argument(keyword, "constant", flags)
        return Argument(keyword, name)

    @functools.cached_property
    def passed(self) -> tuple[Slot, ...]:
        """The operands that reach user code. They come first."""
        return tuple(slot for argument in self.arguments for slot in argument.slots)

    @functools.cached_property
    def slots(self) -> tuple[Slot, ...]:
        slots = dict.fromkeys(self.passed)
        if self.reads_ctx:  # To run forward again.
            slots.update(dict.fromkeys(Slot("input", i) for i in range(len(self.layout.inputs))))
        return (*slots, *([Slot("ticket", 0)] if self.takes_ticket else []))

    @functools.cached_property
    def reads_ctx(self) -> bool:
        return self.rule.kind != "forward" and "ctx" in self.rule.provided

    @functools.cached_property
    def operands(self) -> tuple[Spec, ...]:
        inputs, outputs = self.layout.inputs, self.layout.outputs
        seeds = outputs if self.rule.kind == "backward" else inputs
        specs = {"input": inputs, "output": outputs, "seed": seeds, "ticket": (_TICKET,)}
        return tuple(specs[role][position] for role, position in self.slots)

    @property
    def returned(self) -> tuple[Spec, ...]:
        """Every array that user code returns."""
        return self.layout.inputs if self.rule.kind == "backward" else self.layout.outputs

    @functools.cached_property
    def kept(self) -> tuple[int, ...]:
        """Which of those are results."""
        if self.rule.kind == "backward":
            return self.wanted
        everything = self.rule.kind == "forward"
        return tuple(i for i, spec in enumerate(self.returned) if everything or spec.differentiable)

    @functools.cached_property
    def adds(self) -> tuple[bool, ...]:
        """For each of those, whether it is a sum over some of the batch."""
        return tuple(map(any, self.summed)) or (False,) * len(self.kept)

    @functools.cached_property
    def results(self) -> tuple[Spec, ...]:
        return (*(self.returned[i] for i in self.kept), *([_TICKET] if self.gives_ticket else []))

    def batch_shape(self, operand_shapes: Sequence[Shape]) -> Shape:
        axes = zip(*(shape[: len(self.looped)] for shape in operand_shapes), strict=True)
        return tuple(next((size for size in sizes if size != 1), 1) for sizes in axes)

    def per_result(self, batch: Sequence[Any], where_summed: Any) -> list[tuple[Any, ...]]:
        """For each result, an entry for each batch axis: from `batch`, or else `where_summed`."""
        flags = self.summed or [(False,) * len(batch)] * len(self.results)
        return [
            tuple(
                where_summed if summed else entry for entry, summed in zip(batch, row, strict=True)
            )
            for row in flags
        ]

    def result_shapes(self, operand_shapes: Sequence[Shape]) -> list[Shape]:
        batches = self.per_result(self.batch_shape(operand_shapes), where_summed=1)
        return [(*batch, *spec.shape) for batch, spec in zip(batches, self.results, strict=True)]


def _operands(keyword: str | None, tree: PyTreeDef, role: Any, leaves: Sequence[int]) -> Argument:
    return Argument(keyword, "operands", tree, tuple(Slot(role, i) for i in leaves))
