"""Outside jit, the host is called directly: nothing compiles, and exceptions stay themselves."""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxops._bridge.plan import HANDLE, Plan, Shape
from jaxops._bridge.run.host import Host, explain
from jaxops._bridge.run.locks import enclosing
from jaxops._bridge.run.store import serials
from jaxops._bridge.statics import Statics
from jaxops._core import jax_internals

_config: Any = jax.config

# The results go where the operands and JAX's settings say. This is far quicker than device_put.
_place = jax.jit(lambda operands, results: results, keep_unused=True)


def _has_plain_settings() -> bool:
    """Whether results can skip `_place`, which would be a third of a small call's time."""
    return not _config.jax_default_device and jax.sharding.get_abstract_mesh().empty


@functools.cache
def _default_sharding() -> jax.sharding.Sharding:
    with jax.ensure_compile_time_eval():
        return jax.device_put(np.False_, jax.local_devices()[0]).sharding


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
        self._handle = plan.result_index(HANDLE)
        self._has_native_loop = any(plan.looped) and plan.rule.is_numba and plan.compute is None

    def __call__(self, operands: Sequence[Any], statics: Statics) -> Sequence[jax.Array]:
        can_compile = not _config.jax_disable_jit
        committed, arrays = {}, []
        for x in operands:
            if not isinstance(x, jax.Array):
                x = np.asarray(x, jax.typeof(x).dtype)
            elif x.committed:  # Any other is on one device.
                if can_compile and len(x.sharding.device_set) > 1:
                    return self._program(statics)(*operands)
                committed[x.sharding] = x
            arrays.append(x)
        anchors = list(committed.values())
        if len(anchors) > 1 and can_compile:
            _place(anchors, ())  # JAX refuses operands that are on different devices.
        # A program would keep other static values alive, and Numba's would hold copies of them.
        if self._has_native_loop and can_compile and statics.plain:
            # After a failure, the direct call below raises the exception itself.
            with contextlib.suppress(jax.errors.JaxRuntimeError, ValueError, FloatingPointError):
                return jax.block_until_ready(self._program(statics)(*operands))

        results = self._run(statics, arrays)
        if anchors or not _has_plain_settings():
            placed = _place(anchors, results) if can_compile else jax.device_put(results)
        else:
            placed = list(map(jax_internals.put_uncommitted, self._types, self._home, results))
        if self._handle is not None:  # The state dies with the pullback that holds its handle.
            for serial in serials(results[self._handle]):
                weakref.finalize(placed[self._handle], self._host.store.pop, serial).atexit = False
        return placed

    @functools.cached_property
    def _home(self) -> list[jax.sharding.Sharding]:
        return [_default_sharding()] * len(self._types)

    def _run(self, statics: Statics, operands: Sequence[Any]) -> list[np.ndarray]:
        run = self._runners.get(inside := enclosing.value)
        if run is None:
            run = self._runners[inside] = self._host.runner(self._plan, self._shapes)
        results = list(map(np.empty, self._result_shapes, self._dtypes))
        try:
            run(statics, None, *map(np.asarray, operands), *results)
        except Exception as error:
            explain(self._plan, error)
            raise
        if _config.jax_debug_nans or _config.jax_debug_infs:
            self._check_finite(results)
        return results

    def _check_finite(self, results: Sequence[np.ndarray]) -> None:
        """JAX's own check would name whatever placed the results, not the op."""
        checks = (
            ("nan", np.isnan, _config.jax_debug_nans),
            ("inf", np.isinf, _config.jax_debug_infs),
        )
        for (name, test, is_on), (array, result) in itertools.product(
            checks, zip(results, self._plan.results, strict=True)
        ):
            if is_on and result.spec.differentiable and test(array).any():
                raise FloatingPointError(
                    f"invalid value ({name}) encountered in {self._plan.where}: "
                    f"{self._plan.returns.noun}{result.spec.label}"
                )
