"""Outside jit, the host is called directly: nothing compiles, and exceptions stay themselves."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jaxlib.xla_client import batched_device_put

from jaxops._bridge import host, transports
from jaxops._bridge.call import Call
from jaxops._bridge.signature import Shape
from jaxops._bridge.threads import enclosing

_config: Any = jax.config

# The results go where the operand and JAX's settings say. This is far quicker than device_put.
_place = jax.jit(lambda operand, *results: results, keep_unused=True)


def _has_plain_settings() -> bool:
    """Whether results can skip `_place`, which would be a third of a small call's time."""
    is_placed = _config.jax_default_device or not jax.sharding.get_abstract_mesh().empty
    return not (is_placed or _config.jax_debug_nans or _config.jax_debug_infs)


class EagerCall:
    """A call on concrete operands of known shapes. `bind` is the same call, for a program."""

    def __init__(self, call: Call, shapes: Sequence[Shape], bind: Callable[..., Any]) -> None:
        self._call, self._shapes, self._bind = call, shapes, bind
        self._runners: dict[Any, Callable[..., Any]] = {}
        self._types = [
            jax.core.ShapedArray(shape, spec.dtype)
            for shape, spec in zip(call.result_shapes(shapes), call.results, strict=True)
        ]
        # A program would keep other static values alive, and Numba's would hold copies of them.
        self._has_native_loop = any(call.looped) and call.rule.is_numba and call.statics.plain

    def __call__(self, operands: Sequence[Any]) -> Sequence[jax.Array]:
        can_compile = not _config.jax_disable_jit
        anchor, uncommitted, arrays = None, None, []
        for x in operands:
            if not isinstance(x, jax.Array):
                x = np.asarray(x, jax.typeof(x).dtype)
            elif x.committed:  # Any other is on one device.
                if can_compile and len(x.sharding.device_set) > 1:
                    return self._program()(*operands)
                anchor = x
            else:
                uncommitted = x
            arrays.append(x)
        if self._has_native_loop and can_compile:
            # After a failure, the direct call below raises the exception itself.
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                return jax.block_until_ready(self._program()(*operands))

        run = self._runners.get(inside := enclosing.value)
        if run is None:
            run = self._runners[inside] = transports.allocating_runner(self._call, self._shapes)
        try:
            results = run(*arrays)
        except Exception as error:
            host.explain(self._call, error)
            raise
        if anchor is None and uncommitted is not None and _has_plain_settings():
            sharding = uncommitted.sharding
            devices = list(sharding.device_set)
            return [
                batched_device_put(aval, sharding, [result], devices, False)
                for aval, result in zip(self._types, results, strict=True)
            ]
        return _place(anchor, *results) if can_compile else jax.device_put(results)

    def _program(self) -> Callable[..., Any]:
        call = self._call
        return call.op.cached((call, "program"), jax.jit, functools.partial(self._bind, call=call))
