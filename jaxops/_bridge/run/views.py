"""`zero_copy`: user code works on views of the program's own buffers, and may not keep them."""

import gc
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxops._bridge.plan import Plan, Shape
from jaxops._bridge.run.results import returned_tree
from jaxops._bridge.statics import Statics


class _Owner(np.ndarray):
    """NumPy points a view at the memory's owner, but stops at an array of another class."""


def without_leaks(plan: Plan, run: Callable[..., Any]) -> Callable[..., Any]:
    """`run` on views of its arrays, none of which may outlive it."""
    specs = [x.spec for x in plan.arrays]

    def run_on_views(statics: Statics, state: Any, *buffers: Any) -> None:
        owners = [buffer.__array__().view(_Owner).view(_Owner) for buffer in buffers]
        alive = list(map(weakref.ref, owners))
        run(statics, state, *[owner.view(np.ndarray) for owner in owners])
        del owners
        if [owner for owner in alive if owner() is not None]:
            gc.collect()  # The holder may be only a cycle that nothing reaches.
            for owner, spec in zip(alive, specs, strict=True):
                if owner() is not None:
                    raise RuntimeError(
                        f"{plan.where}: a view of {spec.label} was kept after the call. With "
                        "zero_copy=True its memory is reused. Keep a `.copy()`, on ctx too."
                    )

    return run_on_views


def read_only(array: np.ndarray) -> np.ndarray:
    """A view, or a copy of an array that is not C-contiguous: C code may be given the pointer."""
    array = array.view() if array.flags.c_contiguous else array.copy()
    array.setflags(False)  # type: ignore[call-arg]  # Quicker than `write=False`.
    return array


def writing(
    plan: Plan, batch: Shape, invoke: Callable[..., Any], puts: Sequence[tuple[int, Any, int]]
) -> Callable[..., None]:
    """The step for user code that writes into `out`.

    `puts` has, for each result, its place in `out`, how to store it, and its place in the plan.
    """
    tree, specs = returned_tree(plan), plan.returns.specs
    sums = {y.slot.position for y in plan.results if any(y.summed)}
    direct = {leaf: index for leaf, _, index in puts if leaf not in sums}

    def step(statics: Statics, ctx: Any, *buffers: Any) -> None:
        arrays = [buffer.__array__() for buffer in buffers]
        operands, arrays = arrays[: len(plan.operands)], arrays[len(plan.operands) :]
        out = [
            arrays[direct[leaf]]
            if leaf in direct and arrays[direct[leaf]].flags.c_contiguous
            else np.empty((*batch, *spec.shape), spec.dtype)
            for leaf, spec in enumerate(specs)
        ]
        result = invoke(statics, ctx, *operands, tree.unflatten(out))
        if result is not None and not {*map(id, jax.tree.leaves(result))} <= {*map(id, out)}:
            raise TypeError(
                f"{plan.where}: returned a value, but with zero_copy=True results go into `out`. "
                "Write `out[...] = value`, and return nothing."
            )
        for leaf, put, index in puts:
            if out[leaf] is not arrays[index]:
                put(out[leaf], arrays[index])

    return step
