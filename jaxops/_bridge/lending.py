"""`zero_copy`: lending the program's own buffers to user code, and getting them back."""

import gc
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxops._bridge.call import Call
from jaxops._bridge.invoke import returned_tree
from jaxops._bridge.layout import Spec
from jaxops._bridge.signature import Shape

# For each width, bits that a result seldom has; as a float, a NaN that no computation makes.
UNWRITTEN = {1: 0xA5, 2: 0x7FD3, 4: 0x7FC5_A1D3, 8: 0x7FF8_5A1D_37C5_A1D3}


class _Fence(np.ndarray):
    """NumPy points a view at the memory's owner, but stops at an array of another class."""


def read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.setflags(write=False)
    return view


def lend(call: Call, run: Callable[..., None]) -> Callable[..., None]:
    """`run` on views of its arrays, the operands read-only, none of which may outlive it."""
    operands = len(call.operands)

    def run_on_views(*buffers: Any) -> None:
        views, loans = [], []
        for i, buffer in enumerate(buffers):
            fence = buffer.__array__().view(_Fence).view(_Fence)
            if i < operands:
                fence.setflags(False)
            views.append(fence.view(np.ndarray))
            loans.append(weakref.ref(fence))
        run(*views)
        views = fence = None  # type: ignore[assignment]
        if [loan for loan in loans if loan() is not None]:
            gc.collect()  # The holder may be only a cycle that nothing reaches.
            for loan, spec in zip(loans, (*call.operands, *call.results), strict=True):
                if loan() is not None:
                    raise RuntimeError(
                        f"{call.where}: a view of {spec.label} was kept after the call. With "
                        "zero_copy=True its memory is reused. Keep a `.copy()`, on ctx too."
                    )

    return run_on_views


def mark_type(spec: Spec) -> np.dtype:
    """The integer type that holds the mark in a result's first number."""
    return np.dtype(f"u{spec.dtype.itemsize // (2 if spec.dtype.kind == 'c' else 1)}")


def writing(call: Call, batch: Shape, invoke: Callable[..., Any]) -> Callable[..., Any]:
    """`invoke` as a function that returns its results. Its last arguments are their buffers."""
    tree, count, specs = returned_tree(call), len(call.kept), call.returned
    direct = {leaf: i - count for i, leaf in enumerate(call.kept) if not call.adds[i]}
    marked = [
        (leaf, (*[0] * len((*batch, *specs[leaf].shape)), None), mark_type(specs[leaf]))
        for leaf in call.kept
        if 0 not in specs[leaf].shape
    ]

    def unwritten(arguments: Any, buffers: list[np.ndarray], flip: int) -> set[int]:
        """Mark each result's first number, run user code, and see which marks are left."""
        marks = []
        for leaf, first, word in marked:
            bits = buffers[leaf][first].view(word)
            bits[0] = mark = UNWRITTEN[word.itemsize] ^ flip
            marks.append((leaf, bits, mark))
        result = invoke(*arguments, tree.unflatten(buffers))
        if result is not None and not {*map(id, jax.tree.leaves(result))} <= {*map(id, buffers)}:
            raise TypeError(
                f"{call.where}: returned a value, but with zero_copy=True results go into `out`. "
                "Write `out[...] = value`, and return nothing."
            )
        return {leaf for leaf, bits, mark in marks if bits.item(0) == mark}

    def invoke_into(*arrays: Any) -> Any:
        buffers = [
            arrays[direct[leaf]] if leaf in direct else np.empty((*batch, *spec.shape), spec.dtype)
            for leaf, spec in enumerate(specs)
        ]
        left = unwritten(arrays[:-count], buffers, flip=0)
        # A result may equal one mark by chance, but not two.
        if left and (left := left & unwritten(arrays[:-count], buffers, flip=2)):
            raise RuntimeError(
                f"{call.where}: `out` was not written for {specs[min(left)].label}. It starts "
                "uninitialised: write all of it, with `out[...] = value`, not `out = value`."
            )
        return tree.unflatten(buffers)

    return invoke_into
