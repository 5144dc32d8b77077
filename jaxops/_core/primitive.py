"""What every JAX primitive in jaxops shares."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core

_NO_SOURCE = core.DebugInfo("jaxops", "lease", (), ())


class Primitive(core.Primitive):
    """A primitive with several results, whose parameters are freed with the program they are in.

    JAX caches abstract evaluation by parameters and keeps them alive, unless one is a jaxpr: then
    the entry dies with that jaxpr. So each call carries an empty one, `lease`, which rules ignore.
    """

    multiple_results = True

    def __call__(self, *operands: Any, **params: Any) -> list[jax.Array]:
        lease = core.Jaxpr((), (), (), (), debug_info=_NO_SOURCE)
        return self.bind(*operands, **params, lease=lease)


def varying_axes(*arrays: Any) -> frozenset[Any]:
    """The `shard_map` axes along which any of the arrays differs between devices."""
    return frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in arrays))


def vary_alike(arrays: Sequence[Any], like: Sequence[Any] = ()) -> list[Any]:
    """Mark all the arrays as varying wherever one of them, or of `like`, does.

    The mark transposes to a `psum`, which is how a replicated input gets its summed gradient.
    """
    axes = varying_axes(*arrays, *like)
    if not axes:
        return list(arrays)
    missing = [tuple(sorted(axes - varying_axes(x), key=str)) for x in arrays]
    return [lax.pcast(x, m, to="varying") if m else x for x, m in zip(arrays, missing, strict=True)]
