"""Calls on a mesh: each device runs its own part of the batch, and sees core dimensions whole."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.core import ShapedArray
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from jaxops._bridge.plan import Plan


def mesh_of(avals: Sequence[ShapedArray]) -> AbstractMesh:
    meshes = (aval.sharding.mesh for aval in avals)
    return next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())


def is_explicit(mesh: AbstractMesh) -> bool:
    return AxisType.Explicit in mesh.axis_types


def _names(entry: Any) -> tuple[Any, ...]:
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def _batch_spec(avals: Sequence[ShapedArray], rank: int) -> list[Any]:
    """How each batch axis is sharded: like the first operand that shards it."""
    spec: list[Any] = []
    for axis in range(rank):
        taken = {name for entry in spec for name in _names(entry)}
        entries = (aval.sharding.spec[axis] for aval in avals if aval.shape[axis] != 1)
        spec.append(next((e for e in entries if e and taken.isdisjoint(_names(e))), None))
    return spec


def _spec(batch: Sequence[Any], shape: Sequence[int]) -> PartitionSpec:
    entries = [None if size == 1 else entry for entry, size in zip(batch, shape, strict=False)]
    return PartitionSpec(*entries, *[None] * (len(shape) - len(batch)))


def align(operands: Sequence[jax.Array], rank: int) -> list[jax.Array]:
    """Shard the operands' batch axes alike, and gather their core dimensions."""
    avals = [jax.typeof(x) for x in operands]
    mesh = mesh_of(avals)
    if not is_explicit(mesh):
        return list(operands)
    batch = _batch_spec(avals, rank)
    shardings = [NamedSharding(mesh, _spec(batch, aval.shape)) for aval in avals]
    return list(map(shard_as, operands, shardings))


def shard_as(x: jax.Array, sharding: NamedSharding) -> jax.Array:
    return x if jax.typeof(x).sharding.spec == sharding.spec else _reshard(x, sharding)


# Under jit, an abstract mesh will do; outside it, `reshard` wants the devices.
_reshard = jax.jit(jax.sharding.reshard, static_argnums=1, inline=True)


def result_types(plan: Plan, avals: Sequence[ShapedArray]) -> list[ShapedArray]:
    shapes = plan.result_shapes([aval.shape for aval in avals])
    mesh, batch = mesh_of(avals), _batch_spec(avals, len(plan.looped))
    varying = frozenset().union(*(aval.manual_axis_type.varying for aval in avals))
    return [
        ShapedArray(
            shape,
            result.spec.dtype,
            sharding=NamedSharding(mesh, _spec(batch, shape)),
            manual_axis_type=jax.sharding.ManualAxisType(varying=varying),
        )
        for shape, result in zip(shapes, plan.results, strict=True)
    ]


def needs_splitting(mesh: AbstractMesh) -> bool:
    """Whether a callback has to go in a `shard_map`, which it needs to cover every mesh axis."""
    return is_explicit(mesh) or {AxisType.Manual, AxisType.Auto} <= set(mesh.axis_types)


def on_each_device(
    plan: Plan, run: Callable[..., Sequence[jax.Array]], *operands: jax.Array
) -> Sequence[jax.Array]:
    operands = tuple(align(operands, len(plan.looped)))
    avals = [jax.typeof(x) for x in operands]
    mesh, batch = mesh_of(avals), _batch_spec(avals, len(plan.looped))

    def run_local(*shards: jax.Array) -> list[jax.Array]:
        results = []
        for local, result in zip(run(*shards), plan.results, strict=True):
            entries = itertools.compress(batch, result.summed)
            names = tuple(name for entry in entries for name in _names(entry))
            results.append(lax.psum(local, names) if names else local)
        return results

    return jax.shard_map(
        run_local,
        mesh=mesh,
        in_specs=tuple(_spec(batch, aval.shape) for aval in avals),
        out_specs=[aval.sharding.spec for aval in result_types(plan, avals)],
        axis_names=frozenset(mesh.axis_names) - frozenset(mesh.manual_axes),
        check_vma=False,
    )(*operands)
