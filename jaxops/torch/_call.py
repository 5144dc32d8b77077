"""A kernel with some batch axes, and the custom op that runs it."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._extension import adapter_op
from jaxops.torch._batching import batch_of
from jaxops.torch._derivatives import Pullback, Pushforward
from jaxops.torch._failures import CodeError
from jaxops.torch._kernel import Kernel
from jaxops.torch._passes import Passes

Arrays = Sequence[Any]


class Call:
    """Its operands have `rank` leading batch axes, of size 1 where an operand is shared.

    Args:
        options: Those of `custom_op` that concern how it runs, not what it returns.
    """

    def __init__(self, kernel: Kernel, rank: int, options: Mapping[str, Any]) -> None:
        self.kernel, self.rank, self._options = kernel, rank, options
        self._relatives: dict[Hashable, Call] = {}
        executor = options.get("executor")
        is_pinned = isinstance(executor, ThreadPoolExecutor) and not options.get("thread_safe")
        # The bridge spreads elements over an executor, and fails them one by one.
        self._needs_elements = bool(options.get("nan_on") or not (executor is None or is_pinned))

    def __repr__(self) -> str:
        return self.kernel.code.target.name

    def __call__(self, operands: Arrays) -> Arrays:
        """The results, from the bridge. JAX can take one derivative of them."""
        if not (self._needs_elements or any(map(_is_on_mesh, operands))):
            return self._batched_op(*operands)
        results = _map_axes(self._element_op, self.rank)(*operands)
        if not self.rank:
            return results
        totals = []
        for array, result in zip(results, self.kernel.results, strict=True):
            axes = [axis for axis, size in enumerate(result.batch((0,) * self.rank)) if size]
            totals.append(jnp.sum(array, axes, keepdims=True) if axes else array)
        return totals

    def untraced(self, operands: Arrays) -> Arrays:
        """The same for operands that are not tracers, to which no vmap can add an axis."""
        if self.rank or self._needs_elements:
            return self(operands)
        return self._batched_op(*operands)

    def mapped(self) -> "Call":
        """With one more batch axis, in front."""
        return self._relative("mapped", lambda: self.kernel, self.rank + 1)

    def pullback(self, wanted: tuple[int, ...], operands: Arrays) -> "Call":
        summed = tuple(tuple(n == 1 for n in jnp.shape(operands[i])[: self.rank]) for i in wanted)
        kernel = functools.partial(Pullback, self.kernel, wanted, summed)
        return self._relative(("pullback", wanted, summed), kernel, self.rank)

    def pushforward(self, wanted: tuple[int, ...]) -> "Call":
        kernel = functools.partial(Pushforward, self.kernel, wanted)
        return self._relative(("pushforward", wanted), kernel, self.rank)

    def _relative(self, key: Hashable, kernel: Callable[[], Kernel], rank: int) -> "Call":
        if key not in self._relatives:
            self._relatives[key] = Call(kernel(), rank, self._options)
        return self._relatives[key]

    @functools.cached_property
    def _batched_op(self) -> Callable[..., Arrays]:
        return _declare(self.kernel, self.rank, {**self._options, "vectorized": True})

    @functools.cached_property
    def _element_op(self) -> Callable[..., Arrays]:
        return _declare(self.kernel, 0, self._options)


def _declare(kernel: Kernel, rank: int, options: Mapping[str, Any]) -> Callable[..., Arrays]:
    passes = Passes(kernel, rank, options.get("thread_safe", False), options.get("nan_on"))
    if options.get("nan_on"):
        options = {**options, "nan_on": CodeError}
    forward = functools.partial(passes.forward)
    forward.__name__ = kernel.code.target.name  # type: ignore[attr-defined]
    infer = functools.partial(_result_types, kernel, rank)
    op = adapter_op(forward, remedy="Rewrite this part in JAX.", infer=infer, **options)
    op.def_backward(passes.backward)
    op.def_tangent(passes.tangent)
    return op


def _result_types(kernel: Kernel, rank: int, *operands: Any) -> list[jax.ShapeDtypeStruct]:
    batch = batch_of(operands, rank)
    return [jax.ShapeDtypeStruct((*r.batch(batch), *r.shape), r.dtype) for r in kernel.results]


def _is_on_mesh(operand: Any) -> bool:
    """On an explicit mesh the bridge spreads a batch over the devices, if it sees the batch."""
    return bool(jax.typeof(operand).sharding.mesh.explicit_axes)


def _map_axes(fn: Callable[..., Arrays], rank: int) -> Callable[..., Arrays]:
    """`fn` under a `jax.vmap` for each batch axis."""

    def mapped(*operands: Any) -> Arrays:
        (size,) = batch_of(operands, 1)
        axes = [0 if len(x) == size else None for x in operands]
        rows = [x if len(x) == size else jnp.squeeze(x, 0) for x in operands]
        return jax.vmap(_map_axes(fn, rank - 1), axes)(*rows)

    return mapped if rank else fn
