"""`ctx`: what a forward pass leaves on the host for its rules."""

import collections
import threading
from typing import Any, NoReturn

import numpy as np

from jaxops._bridge.plan import HANDLE, Plan, Shape, Slot
from jaxops._bridge.run.user_code import Step, evaluator
from jaxops._bridge.statics import Statics

_MUTABLE = {list, dict, set, collections.deque, collections.OrderedDict, collections.defaultdict}


class Context:
    """Holds, as attributes, whatever one forward call saves for its backward."""


class PrivateState:
    """Base of what an adapter puts on `ctx`, and which the bridge does not look inside.

    The adapter promises that no other call changes it, and that a rule can use it again.
    """

    __slots__ = ()


class FrozenContext(Context):
    """A `ctx` after its forward call. One may serve many backward calls, so none may change it."""

    def __getattr__(self, name: str) -> NoReturn:
        saved = ", ".join(vars(self)) or "nothing"
        raise AttributeError(f"ctx has no `{name}`; forward saved {saved}. Set ctx.{name} there.")

    def __setattr__(self, name: str, value: Any = None) -> NoReturn:
        raise AttributeError(f"ctx is read-only after forward. Keep `{name}` in a local variable.")

    __delattr__ = __setattr__


def freeze(ctx: Context) -> int:
    """Make `ctx` and its arrays read-only, and return how many bytes those hold."""
    sizes: list[int] = []
    attributes = vars(ctx)
    for name, value in attributes.items():
        attributes[name] = _read_only(value, sizes, depth=4)
    ctx.__class__ = FrozenContext
    return sum(sizes)


def duplicate(ctx: Context) -> Context:
    """A frozen `ctx` with containers of its own, which one backward call may use up."""
    twin = Context()
    vars(twin).update(vars(ctx))
    freeze(twin)
    return twin


def _read_only(value: Any, sizes: list[int], depth: int) -> Any:
    """`value` in new containers, with read-only views for arrays, whose sizes go in `sizes`."""
    kind = type(value)
    if isinstance(value, np.ndarray):
        sizes.append(value.nbytes)
        value = value.view()  # The array itself may be in use elsewhere.
        value.setflags(False)
    elif depth and kind in _MUTABLE:
        value = value.copy()
        if kind is not set:
            for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
                value[key] = _read_only(item, sizes, depth - 1)
    elif depth and (kind is tuple or (isinstance(value, tuple) and hasattr(value, "_make"))):
        value = getattr(value, "_make", tuple)([_read_only(x, sizes, depth - 1) for x in value])
    else:  # Such as a sparse matrix.
        parts = list(getattr(value, "__dict__", {}).values())
        sizes += [part.nbytes for part in parts if isinstance(part, np.ndarray)]
    return value


class Saved:
    """One element's state. Without a `ctx`, the first rule to need one runs forward again."""

    def __init__(self, ctx: Context | None = None) -> None:
        self.ctx, self.nbytes = ctx, freeze(ctx) if ctx else 0
        self.is_reused, self.lock = False, threading.Lock()


def with_ctx(plan: Plan, batch: Shape, step: Step) -> Step:
    """`step`, with a `ctx` where its rule takes one. States go in and out as `Saved`."""
    if "ctx" not in plan.rule.provided:
        return step
    if plan.inner is None or plan.is_forward:
        saves = plan.result_index(HANDLE) is not None

        def forward(statics: Statics, _: None, *arrays: Any) -> Saved | None:
            step(statics, ctx := Context(), *arrays)
            return Saved(ctx) if saves else None

        return forward

    evaluate = evaluator(plan.inner, batch)
    inputs = [plan.operand_index(Slot("input", i)) for i in range(len(plan.layout.inputs))]

    def rule(statics: Statics, saved: Saved | None, *arrays: Any) -> None:
        saved = saved or Saved()
        with saved.lock:
            if saved.ctx is None:
                evaluate(statics, ctx := Context(), [arrays[i] for i in inputs])
                freeze(ctx)
                saved.ctx = ctx
        step(statics, duplicate(saved.ctx) if saved.is_reused else saved.ctx, *arrays)

    return rule
