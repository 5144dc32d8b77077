"""Under `jax.checkpoint`, seeing that forward's second run agrees with its first.

The first leaves a few numbers that summarise its results, and the second compares its own.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._bridge.plan import Operand, Plan, Result, Rule, Shape, Slot, Spec
from jaxops._bridge.run import agreement
from jaxops._bridge.run.user_code import Step
from jaxops._bridge.trace import sharding
from jaxops._bridge.trace.primitive import host_call_p
from jaxops._core import jax_internals
from jaxops._core.linear import Arrays
from jaxops._core.primitive import vary_alike

_FLAG = Spec((), np.dtype(bool), "whether the runs agree")
_PROJECTIONS = 3


def _both_runs(*, op: Any, plan: Plan, statics: Any, **_: Any) -> Any:
    """Functions to stand for the first run and the second, or `None` with nothing to check."""
    smooth = [i for i in plan.layout.smooth if 0 not in plan.layout.outputs[i].shape]
    if not plan.is_forward or not smooth:
        return None
    call = functools.partial(host_call_p, op=op, statics=statics)

    def run(operands: Arrays) -> tuple[Arrays, jax.Array, jax.Array]:
        results = call(*operands, plan=plan)
        summary = jnp.stack([_summary(lax.stop_gradient(results[i])) for i in smooth])
        return results, summary, _checksum(lax.stop_gradient(operands))

    def first(*operands: jax.Array) -> list[jax.Array]:
        results, *summaries = run(operands)
        return [*results, *summaries]

    def second(*arguments: jax.Array) -> list[jax.Array]:
        *operands, first_summary, first_checksum = arguments
        results, summary, checksum = run(operands)
        gaps = jnp.sqrt(jnp.mean((summary - first_summary)[:, 1:] ** 2, 1))
        largest = [_finite(x).max(initial=0) for x in map(abs, _inexact(operands))]
        dtypes = [results[i].dtype for i in smooth]
        scale = lax.stop_gradient(functools.reduce(jnp.maximum, largest, jnp.float32(0)))
        is_close = agreement.within_tolerance(jnp, gaps, summary[:, 0], dtypes, scale)
        # XLA may round the recomputed inputs differently, and then any difference is fair.
        agrees = is_close | (checksum != first_checksum) | ~jnp.isfinite(summary).all()
        require = functools.partial(call, plan=_requirement(plan))
        if sharding.mesh_of([jax.typeof(x) for x in results]).empty:
            (agrees,) = lax.cond(agrees, lambda agrees: [agrees], require, agrees)
        else:  # If one device is to fail, all must be there.
            (agrees,) = require(agrees)
        return [jnp.where(agrees, y, jnp.zeros_like(y)) for y in results]

    return [jax.numpy_dtype_promotion("standard")(fn) for fn in (first, second)]


def _inexact(arrays: Arrays) -> list[jax.Array]:
    return [x for x in arrays if jnp.issubdtype(x.dtype, jnp.inexact)]


def _finite(x: jax.Array) -> jax.Array:
    x = x.astype(np.float32)
    return jnp.where(jnp.isfinite(x), x, 0)


def _summary(y: jax.Array) -> jax.Array:
    """The root mean square, then sums with random signs: they move as far as `y` does."""
    y = _finite(y.real + y.imag / 2 if jnp.iscomplexobj(y) else y)
    bits = jnp.uint32(0x9E3779B9)
    for axis in range(y.ndim):
        bits = (bits + lax.broadcasted_iota(np.uint32, y.shape, axis)) * np.uint32(0x85EBCA6B)
        bits = (bits ^ (bits >> 15)) * np.uint32(0xC2B2AE35)
    sums = [jnp.sum(y * (((bits >> 31 - i) & 1) * 2.0 - 1)) for i in range(_PROJECTIONS)]
    return jnp.stack([jnp.sqrt(jnp.sum(y * y)), *sums]) / max(y.size, 1) ** 0.5


def _checksum(operands: Sequence[jax.Array]) -> jax.Array:
    parts = [
        p for x in _inexact(operands) for p in ((x.real, x.imag) if x.dtype.kind == "c" else [x])
    ]
    words = [
        lax.bitcast_convert_type(p if p.itemsize >= 4 else _finite(p), np.uint32) for p in parts
    ]
    return sum(vary_alike([jnp.sum(w, dtype=np.uint32) for w in words]), jnp.uint32(0))


def _requirement(forward: Plan) -> Plan:
    """A call that passes its operand on, and fails where that is false."""
    return dataclasses.replace(
        forward,
        rule=_REQUIRE,
        convention=forward.convention._replace(vectorized=True, zero_copy=False),
        arguments=(),
        operands=(Operand(Slot("flag"), _FLAG),),
        results=(Result(Slot("flag"), _FLAG, ()),),
        looped=(),
        inner=None,
        compute=_require,
    )


def _require(plan: Plan, batch: Shape) -> Step:
    def step(statics: Any, state: None, agrees: Any, result: Any) -> None:
        if not agrees.__array__().all():
            raise agreement.unrepeatable(plan)
        result.__array__()[...] = True

    return step


_REQUIRE = Rule("second forward", _require, (), frozenset())

jax_internals.on_recomputation(host_call_p, _both_runs)
