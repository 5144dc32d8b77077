"""Giving a rule the `ctx` of its own forward call, as that call left it.

State that nothing else refers to cannot change until a rule uses it. Other state is checked, and
where it is lost or has been overwritten, forward runs again.
"""

import contextlib
import functools
import pickle
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxops._bridge.plan import HANDLE, Operand, Plan, Rule, Shape, Slot
from jaxops._bridge.run import agreement, sharing
from jaxops._bridge.run.arguments import picker
from jaxops._bridge.run.context import Context, freeze
from jaxops._bridge.run.user_code import Step, as_array, evaluator
from jaxops._bridge.statics import Statics

_repeats: weakref.WeakKeyDictionary[Rule, bool] = weakref.WeakKeyDictionary()
"""Whether a rule gives the same answer twice from one state that is not transparent."""

latest_run: list[object] = [[]]
"""Holds a new object for each run of user code that could overwrite a shared solver's state."""


class Saved:
    """One element's state. Without a `ctx`, the first rule to need one runs forward again."""

    ctx: Context | None = None
    nbytes = 0
    hides_size = False
    is_reused = False
    """Whether more than one run of a rule may get it."""
    is_watched = False
    """Whether it could change before its first use."""
    is_transparent = True
    """Whether any change to it would show in an image."""
    is_used = False
    pickled: bytes | None = None
    """The attributes of a `ctx` that was made in another process."""
    lock: Any = None
    _image: sharing.Image | None = None
    _run: object = None

    def __reduce__(self) -> Any:
        return _arrived, (self.pickled, self.is_reused)

    def hold(self, ctx: Context) -> "Saved":
        self.ctx = ctx
        opaque: list[bool] = []
        if (nbytes := freeze(ctx, opaque)) is not None:
            self.nbytes = nbytes
            if opaque:
                self.hides_size, self.is_transparent = True, all(opaque)
            return self
        found = sharing.survey(ctx)
        self.nbytes, self.hides_size, self.is_transparent = found.nbytes, True, found.is_transparent
        self.is_watched = bool(found.shared) or not found.is_complete
        self._image = sharing.Image(found.shared) if found.shared else None
        self._run = None if found.shares_only_data else latest_run[0]
        return self

    def share(self) -> None:
        if not self.is_reused:
            self.is_reused, self.lock = True, threading.Lock()

    def is_intact(self) -> bool:
        if self.ctx is None or not (self._run is None or self._run is latest_run[0]):
            return False
        return self._image is None or self._image.is_current()

    def forget(self) -> None:
        self.ctx, self.is_used, self._image, self._run = None, False, None, None

    def watch_everything(self) -> None:
        """Before the first of several uses, since a rule may use its state up."""
        self._image, self.is_used = sharing.Image(sharing.survey(self.ctx).everything), True


def _arrived(pickled: bytes | None, is_reused: bool) -> Saved:
    saved = Saved()
    saved.pickled, saved.nbytes = pickled, len(pickled or b"")
    if is_reused:
        saved.share()
    return saved


def with_ctx(plan: Plan, batch: Shape, step: Step) -> Step:
    """`step`, with a `ctx` where its rule takes one. States go in and out as `Saved`."""
    if "ctx" not in plan.rule.provided:
        return step
    return _saving(plan, step) if plan.is_forward else _Restoring(plan, batch, step).run


def _saving(plan: Plan, step: Step) -> Step:
    saves = plan.result_index(HANDLE) is not None

    def forward(statics: Statics, _: None, *arrays: Any) -> Saved | None:
        latest_run[0] = []
        step(statics, ctx := Context(), *arrays)
        return Saved().hold(ctx) if saves else None

    return forward


class _Restoring:
    def __init__(self, plan: Plan, batch: Shape, step: Step) -> None:
        assert plan.inner is not None
        self._plan, self._step, self._forward = plan, step, evaluator(plan.inner, batch)
        places = {x.slot: i for i, x in enumerate(plan.operands)}
        self._inputs = picker([places[Slot("input", i)] for i in range(len(plan.layout.inputs))])
        outputs = [(Slot("sample", i), Slot("output", i)) for i in plan.layout.smooth]
        self._outputs = picker([places[a if a in places else b] for a, b in outputs])
        self._sample = functools.partial(agreement.sample, batch_rank=len(batch))
        # A transposed linear op has had no forward call, and its outputs are only zeros.
        self._has_outputs = plan.operand_index(HANDLE) is not None

    @property
    def _repeats(self) -> bool | None:
        return _repeats.get(self._plan.rule)

    def run(self, statics: Statics, saved: Saved | None, *arrays: Any) -> None:
        saved = saved or Saved()
        if not saved.is_reused:
            if saved.ctx is None or (saved.is_watched and not saved.is_intact()):
                self._remake(statics, saved, arrays)
            return self._step(statics, saved.ctx, *arrays)
        # A rule has the state to itself until it has been seen to leave it intact.
        with saved.lock:
            if not self._can_serve(saved):
                self._remake(statics, saved, arrays)
            if not saved.is_transparent and self._repeats is None:
                self._try_twice(statics, saved, arrays)
                if not self._can_serve(saved):
                    self._remake(statics, saved, arrays)
            if not saved.is_used:
                saved.watch_everything()
                return self._step(statics, saved.ctx, *arrays)
            ctx = saved.ctx
        return self._step(statics, ctx, *arrays)

    def _can_serve(self, saved: Saved) -> bool:
        may_be_spoiled = saved.is_used and not saved.is_transparent and not self._repeats
        return not may_be_spoiled and saved.is_intact()

    def _remake(self, statics: Statics, saved: Saved, arrays: Sequence[Any]) -> None:
        saved.forget()
        if saved.pickled is not None:
            with contextlib.suppress(Exception):  # Not all that can be pickled can be unpickled.
                vars(ctx := Context()).update(pickle.loads(saved.pickled))
                saved.hold(ctx)
                return
        inputs, first = (
            list(map(as_array, pick(arrays))) for pick in (self._inputs, self._outputs)
        )
        first = list(map(self._sample, first))
        ctx, second = self._run_forward(statics, inputs)
        if self._has_outputs and not agreement.agree(first, second, inputs):
            if self._plan.may_mix_residuals:  # Then only a further run is evidence.
                first, (ctx, second) = second, self._run_forward(statics, inputs)
            if not agreement.agree(first, second, inputs):
                raise agreement.unrepeatable(self._plan)
        saved.hold(ctx)

    def _run_forward(self, statics: Statics, inputs: Any) -> tuple[Context, list[np.ndarray]]:
        latest_run[0] = []
        outputs = self._forward(statics, ctx := Context(), inputs)
        return ctx, [self._sample(outputs[i]) for i in self._plan.layout.smooth]

    def _try_twice(self, statics: Statics, saved: Saved, arrays: Sequence[Any]) -> None:
        """Find out whether the rule uses up state that cannot be seen, such as an iterator's.

        The trial has seeds of its own: with zeros, spoiled state could give the right answer.
        """
        plan, rng = self._plan, np.random.default_rng(0)
        operands, results = arrays[: len(plan.operands)], arrays[len(plan.operands) :]
        trial = [
            rng.uniform(0.5, 1, x.shape).astype(x.dtype) if _is_seed(operand) else x
            for operand, x in zip(plan.operands, map(as_array, operands), strict=True)
        ]
        first, second = ([np.zeros_like(y.__array__()) for y in results] for _ in range(2))
        saved.watch_everything()
        try:
            self._step(statics, saved.ctx, *trial, *first)
            self._step(statics, saved.ctx, *trial, *second)
        except Exception:
            _repeats[plan.rule] = False
        else:
            _repeats[plan.rule] = agreement.agree(first, second, first)


def _is_seed(operand: Operand) -> bool:
    return operand.is_vector and operand.spec.differentiable
