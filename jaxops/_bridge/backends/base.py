"""What a backend is: a way from a compiled program to the host."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import jax

from jaxops._bridge.plan import Plan, Shape
from jaxops._bridge.run.host import Host
from jaxops._bridge.statics import Statics
from jaxops._core import jax_internals


class Request(NamedTuple):
    """One call in a program that is being lowered."""

    ctx: Any
    """JAX's context for a lowering rule."""
    host: Host
    plan: Plan
    statics: Statics
    on_cpu: bool
    transport: str
    mesh: jax.sharding.AbstractMesh

    @property
    def shapes(self) -> list[Shape]:
        return [aval.shape for aval in self.ctx.avals_in]

    @property
    def is_replicated(self) -> bool:
        """Whether each of several devices has the whole operands, as on an automatic mesh."""
        return (jax_internals.device_count(self.ctx) or 1) > 1

    @property
    def local_devices(self) -> int:
        """How many of this process's devices make the call."""
        count = jax_internals.device_count(self.ctx) or self.mesh.size
        return max(count // jax.process_count(), 1)

    @property
    def can_share_memory(self) -> bool:
        """Whether the host may read and write XLA's buffers where they are."""
        specs = [x.spec for x in self.plan.arrays]
        # XLA packs numbers that are narrower than a byte, and NumPy does not.
        is_packed = any(jax.dtypes.itemsize_bits(spec.dtype) < 8 for spec in specs)
        return self.on_cpu and self.transport == "auto" and not is_packed


class Backend(Protocol):
    """A module with these two functions."""

    def takes(self, request: Request) -> bool:
        """Whether it can make this call, with the JAX that is installed."""

    def lower(self, request: Request, operands: Sequence[Any]) -> Sequence[Any]:
        """Emit the call, and return its results."""
