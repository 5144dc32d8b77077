"""What a way of differentiating is, and the call that it differentiates."""

import functools
import weakref
import zlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.interpreters import ad

from jaxops._bridge.plan import FAILED, HANDLE, TAG, Plan, Rule, Slot
from jaxops._bridge.statics import Statics
from jaxops._bridge.trace import planning, sharding
from jaxops._bridge.trace.primitive import call_host
from jaxops._core.linear import Arrays, replaced

if TYPE_CHECKING:
    from jaxops._bridge.declare.definition import Definition

Values = Mapping[Slot, Any]


class Site:
    """A forward call of known types, whose inputs `wanted` are being differentiated."""

    def __init__(
        self, op: "Definition", plan: Plan, avals: Sequence[ShapedArray], wanted: tuple[int, ...]
    ) -> None:
        self.op, self.layout, self.wanted = op, plan.layout, wanted
        self.forward = op.plan_forward(plan.layout, plan.looped, wanted)
        self.inputs = list(avals[: len(plan.layout.inputs)])
        self.outputs = sharding.result_types(self.forward, self.inputs)
        self.input_types = [self.inputs[i].to_tangent_aval() for i in wanted]
        self.output_types = [self.outputs[i].to_tangent_aval() for i in self.layout.smooth]
        # The same in every process and trace, since residuals may move between those.
        self.tag = zlib.crc32(repr((op.name, self.layout.inputs, wanted)).encode()) >> 1 | 1
        self._tag_array = np.full((*[1] * len(plan.looped), 1), self.tag, np.uint32)
        self._untouched: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._completed = functools.cache(planning.taking)

    @functools.cached_property
    def summed(self) -> list[tuple[bool, ...]]:
        """For each wanted input, the batch axes along which it is shared."""
        batch = self.forward.batch_shape([aval.shape for aval in self.inputs])
        return [tuple(map(int.__ne__, batch, self.inputs[i].shape)) for i in self.wanted]

    def call(self, plan: Plan, values: Values, statics: Statics) -> Arrays:
        """Run `plan` on the host. Even a rule that reads no `ctx` takes the handle, to free it."""
        values = self.essential(values)
        slots = tuple([slot for slot in (HANDLE, FAILED, TAG) if slot in values])
        plan = self._completed(plan, slots, self.tag)
        return call_host(self.op, plan, statics, [values[x.slot] for x in plan.operands])

    def new_tag(self, is_staged: bool) -> Any:
        """In a program it comes from an operation: JAX keeps a constant out of the residuals."""
        if not is_staged:
            return self._tag_array
        tag = lax.broadcast(np.uint32(self.tag), self._tag_array.shape)
        self._untouched[id(tag)] = tag
        return tag

    def may_be_replaced(self, values: Values) -> bool:
        """Whether the residuals could be zeros, or another branch's, for all that is known now."""
        tag = values.get(TAG)
        if tag is None or self._untouched.get(id(tag)) is tag:
            return False
        is_traced = isinstance(tag, jax.core.Tracer)
        return is_traced or np.asarray(tag).tobytes() != self._tag_array.tobytes()

    def essential(self, values: Values) -> Values:
        """`values`, without the tag if that is known to be right."""
        keeps_tag = self.may_be_replaced(values)
        return {slot: x for slot, x in values.items() if slot != TAG or keeps_tag}

    def with_tangents(self, values: Values, tangents: Arrays) -> Values:
        """`values` and a seed for each input: its tangent, or else zeros."""
        return {**values, **_seeds(self.inputs, self.wanted, tangents)}

    def with_cotangents(self, values: Values, cotangents: Arrays) -> Values:
        """`values` and a seed for each output: its cotangent, or else zeros."""
        return {**values, **_seeds(self.outputs, self.layout.smooth, cotangents)}


def _seeds(avals: Sequence[ShapedArray], positions: Sequence[int], vectors: Arrays) -> Values:
    """An integer's seed is zeros of its own dtype, never float0."""
    arrays = replaced([None] * len(avals), positions, vectors)
    return {
        Slot("seed", i): ad.zeros_like_aval(aval) if x is None else x
        for i, (aval, x) in enumerate(zip(avals, arrays, strict=True))
    }


def read_by(plan: Plan) -> list[Slot]:
    """What `plan` needs of its forward call's inputs and outputs."""
    return [x.slot for x in plan.operands if x.slot.role in ("input", "output", "sample")]


class Derivative:
    """One way of differentiating a site: a linear map of tangents, its transpose, or both.

    A subclass is made from the site and from what the user gave the op for it.
    """

    push_rank: int | None = None
    """Where it gives forward mode, its place in line. Of an op's ways, the lowest is used."""
    pull_rank: int | None = None
    """The same for reverse mode."""
    is_smooth = False
    """Whether JAX can differentiate `push` and `pull` in the residuals, for the next order."""
    constants: frozenset[Slot] = frozenset()
    """The inputs and outputs on which the derivative is known not to depend."""

    def __init__(self, site: Site, given: Any) -> None:
        self.site, self.given = site, given

    @property
    def rules(self) -> list[Rule]:
        return [self.given] if isinstance(self.given, Rule) else []

    @functools.cached_property
    def _plan(self) -> Plan:
        """The call of the rule."""
        raise NotImplementedError

    @property
    def needs(self) -> Sequence[Slot]:
        """The inputs and outputs that `push` and `pull` read."""
        return read_by(self._plan)

    def prepare(self, values: Values, statics: Statics) -> Values | None:
        """Residuals to save in place of `needs`, made once for all the products to come.

        It is called only where no other way has a share in the derivative.
        """
        return None

    def push(self, values: Values, statics: Statics, tangents: Arrays) -> Arrays:
        """The tangents of the outputs that have one, from those of the wanted inputs."""
        raise NotImplementedError

    def pull(self, values: Values, statics: Statics, cotangents: Arrays) -> Sequence[jax.Array]:
        """The transpose of `push`."""
        raise NotImplementedError
