"""Calls on a mesh: each device runs its own part of the batch, and sees core dimensions whole."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.core import ShapedArray
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from jaxops._bridge.call import Call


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


def result_types(call: Call, avals: Sequence[ShapedArray]) -> list[ShapedArray]:
    shapes = call.result_shapes([aval.shape for aval in avals])
    mesh, batch = mesh_of(avals), _batch_spec(avals, len(call.looped))
    varying = frozenset().union(*(aval.manual_axis_type.varying for aval in avals))
    return [
        ShapedArray(
            shape,
            spec.dtype,
            sharding=NamedSharding(mesh, _spec(batch, shape)),
            manual_axis_type=jax.sharding.ManualAxisType(varying=varying),
        )
        for shape, spec in zip(shapes, call.results, strict=True)
    ]


def replicate(results: Sequence[jax.Array]) -> Sequence[jax.Array]:
    """On an automatic mesh, take results off the one device where pure_callback leaves them."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty or not mesh.are_all_axes_auto:
        return results
    return lax.with_sharding_constraint(results, PartitionSpec())


def needs_splitting(mesh: AbstractMesh) -> bool:
    """Whether a callback has to go in a `shard_map`, which it needs to cover every mesh axis."""
    return is_explicit(mesh) or {AxisType.Manual, AxisType.Auto} <= set(mesh.axis_types)


def on_each_device(
    call: Call, run: Callable[..., Sequence[jax.Array]], *operands: jax.Array
) -> Sequence[jax.Array]:
    operands = tuple(align(operands, len(call.looped)))
    avals = [jax.typeof(x) for x in operands]
    mesh, batch = mesh_of(avals), _batch_spec(avals, len(call.looped))
    kept = call.per_result(batch, where_summed=None)

    def run_local(*shards: jax.Array) -> list[jax.Array]:
        results = []
        for result, spec in zip(run(*shards), kept, strict=True):
            lost = [n for e, k in zip(batch, spec, strict=True) if k is None for n in _names(e)]
            results.append(lax.psum(result, tuple(lost)) if lost else result)
        return results

    return jax.shard_map(
        run_local,
        mesh=mesh,
        in_specs=tuple(_spec(batch, aval.shape) for aval in avals),
        out_specs=[aval.sharding.spec for aval in result_types(call, avals)],
        axis_names=frozenset(mesh.axis_names) - frozenset(mesh.manual_axes),
        check_vma=False,
    )(*operands)
