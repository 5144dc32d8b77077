"""`zero_copy`: lending the program's own buffers to user code, and getting them back."""

import gc
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxops._bridge.call import Call
from jaxops._bridge.invoke import returned_tree
from jaxops._bridge.signature import Shape

# NaNs with a payload that no computation makes. One still in `out` shows that nothing was written.
UNWRITTEN = {4: 0x7FC5_A1D3, 8: 0x7FF8_5A1D_37C5_A1D3}


class _Fence(np.ndarray):
    """NumPy points a view at the memory's owner, but stops at an array of another class."""


def lend(call: Call, run: Callable[..., None]) -> Callable[..., None]:
    """`run` on views of its arrays, the operands read-only, none of which may outlive it."""
    operands = len(call.operands)

    def run_on_views(*arrays: np.ndarray) -> None:
        views = [array.view(_Fence).view(_Fence) for array in arrays]
        for view in views[:operands]:
            view.setflags(write=False)
        loans = list(map(weakref.ref, views))
        run(*[view.view(np.ndarray) for view in views])
        views = view = None  # type: ignore[assignment]
        if any(loan() is not None for loan in loans):
            gc.collect()  # The holder may be only a cycle that nothing reaches.
            for loan, spec in zip(loans, (*call.operands, *call.results), strict=True):
                if loan() is not None:
                    raise RuntimeError(
                        f"{call.where}: a view of {spec.label} was kept after the call. With "
                        "zero_copy=True its memory is reused. Keep a `.copy()`, on ctx too."
                    )

    return run_on_views


def writing(call: Call, batch: Shape, invoke: Callable[..., Any]) -> Callable[..., Any]:
    """`invoke` as a function that returns its results. Its last argument holds their buffers."""
    tree = returned_tree(call)
    summed = [any(flags) for flags in call.summed] or [False] * len(call.kept)
    direct = {leaf: i for i, leaf in enumerate(call.kept) if not summed[i]}

    def invoke_into(*values: Any) -> Any:
        *arguments, targets = values
        buffers = [
            targets[direct[leaf]] if leaf in direct else np.empty((*batch, *spec.shape), spec.dtype)
            for leaf, spec in enumerate(call.returned)
        ]
        marks = [(leaf, _mark(buffers[leaf])) for leaf in call.kept]
        result = invoke(*arguments, tree.unflatten(buffers))
        if result is not None and not set(map(id, jax.tree.leaves(result))) <= set(
            map(id, buffers)
        ):
            raise TypeError(
                f"{call.where}: returned a value, but with zero_copy=True results go into `out`. "
                "Write `out[...] = value`, and return nothing."
            )
        for leaf, mark in marks:
            if mark is not None and mark[0] == UNWRITTEN[mark.itemsize]:
                raise RuntimeError(
                    f"{call.where}: `out` was not written for {call.returned[leaf].label}. It "
                    "starts uninitialised: write all of it, with `out[...] = value`, "
                    "not `out = value`."
                )
        return tree.unflatten(buffers)

    return invoke_into


def _mark(buffer: np.ndarray) -> np.ndarray | None:
    """Mark the first number in `buffer` as unwritten, and return a view of its bits."""
    real = buffer.real
    if real.dtype.kind != "f" or real.itemsize not in UNWRITTEN or not real.size:
        return None
    bits = real[(0,) * real.ndim + (None,)].view(f"u{real.itemsize}")
    bits[0] = UNWRITTEN[real.itemsize]
    return bits
