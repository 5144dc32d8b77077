"""Outside jit, the host is called directly: nothing compiles, and exceptions stay themselves."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxops._bridge.plan import Plan, Shape
from jaxops._bridge.run.host import Host, explain
from jaxops._bridge.run.locks import enclosing
from jaxops._bridge.statics import Statics
from jaxops._core import jax_internals

_config: Any = jax.config

# The results go where the operand and JAX's settings say. This is far quicker than device_put.
_place = jax.jit(lambda operand, *results: results, keep_unused=True)


def _has_plain_settings() -> bool:
    """Whether results can skip `_place`, which would be a third of a small call's time."""
    is_placed = _config.jax_default_device or not jax.sharding.get_abstract_mesh().empty
    return not (is_placed or _config.jax_debug_nans or _config.jax_debug_infs)


class EagerCall:
    """A call on concrete operands of known shapes. `program` gives the same call, jitted."""

    def __init__(
        self, host: Host, plan: Plan, shapes: Sequence[Shape], program: Callable[[Statics], Any]
    ) -> None:
        self._host, self._plan, self._shapes, self._program = host, plan, shapes, program
        self._runners: dict[Any, Callable[..., Any]] = {}
        self._result_shapes = plan.result_shapes(shapes)
        self._dtypes = [y.spec.dtype for y in plan.results]
        self._types = list(map(jax.core.ShapedArray, self._result_shapes, self._dtypes))
        self._has_native_loop = any(plan.looped) and plan.rule.is_numba and plan.compute is None

    def __call__(self, operands: Sequence[Any], statics: Statics) -> Sequence[jax.Array]:
        can_compile = not _config.jax_disable_jit
        anchor, uncommitted, arrays = None, None, []
        for x in operands:
            if not isinstance(x, jax.Array):
                x = np.asarray(x, jax.typeof(x).dtype)
            elif x.committed:  # Any other is on one device.
                if can_compile and len(x.sharding.device_set) > 1:
                    return self._program(statics)(*operands)
                anchor = x
            else:
                uncommitted = x
            arrays.append(x)
        # A program would keep other static values alive, and Numba's would hold copies of them.
        if self._has_native_loop and can_compile and statics.plain:
            # After a failure, the direct call below raises the exception itself.
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                return jax.block_until_ready(self._program(statics)(*operands))

        run = self._runners.get(inside := enclosing.value)
        if run is None:
            run = self._runners[inside] = self._host.runner(self._plan, self._shapes)
        results = list(map(np.empty, self._result_shapes, self._dtypes))
        try:
            run(statics, None, *map(np.asarray, arrays), *results)
        except Exception as error:
            explain(self._plan, error)
            raise
        if anchor is None and uncommitted is not None and _has_plain_settings():
            return [
                jax_internals.put_uncommitted(aval, uncommitted.sharding, result)
                for aval, result in zip(self._types, results, strict=True)
            ]
        return _place(anchor, *results) if can_compile else jax.device_put(results)
