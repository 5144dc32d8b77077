"""The backend that every platform has. It copies each array to the host and back."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import mlir

from jaxops._bridge.backends.base import Request
from jaxops._bridge.backends.callbacks import callback
from jaxops._bridge.plan import Shape
from jaxops._core import jax_internals


def takes(request: Request) -> bool:
    return True


def lower(request: Request, operands: Sequence[Any]) -> Sequence[Any]:
    return mlir.lower_fun(functools.partial(_call, request))(request.ctx, *operands)


def _call(request: Request, *operands: jax.Array) -> list[jax.Array]:
    # jax.pure_callback puts each operand on a CPU device from inside the callback, which can wait
    # for the program that is waiting for it. What is under it does not.
    is_direct = jax_internals.has_python_callback(request.ctx, request.mesh)
    run = callback(request, on_every_device=is_direct or not request.is_replicated)
    plan, shapes = request.plan, request.shapes
    dtypes = [x.spec.dtype for x in plan.operands]
    result_shapes, result_dtypes = plan.result_shapes(shapes), [y.spec.dtype for y in plan.results]

    def on_host(*packed: Any) -> list[np.ndarray]:
        results = list(map(np.empty, result_shapes, result_dtypes))
        run(None, *map(_unpack, map(np.asarray, packed), shapes, dtypes), *results)
        return list(map(_pack, results))

    results = map(jax.ShapeDtypeStruct, result_shapes, result_dtypes)
    structs = [jax.eval_shape(_pack, result) for result in results]
    if is_direct:
        packed = jax_internals.python_callback(on_host, structs, *map(_pack, operands))
    else:
        packed = _replicate(jax.pure_callback(on_host, structs, *map(_pack, operands)))
    return list(map(_unpack, packed, result_shapes, result_dtypes))


def _replicate(results: Sequence[jax.Array]) -> Sequence[jax.Array]:
    """On an automatic mesh, take results off the one device where pure_callback leaves them."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty or not mesh.are_all_axes_auto:
        return results
    return lax.with_sharding_constraint(results, jax.P())


def _pack(x: Any) -> Any:
    """64-bit numbers as pairs of words.

    `jax.enable_x64` holds for one thread, and on any other pure_callback would round them.
    """
    if x.dtype.itemsize < (16 if x.dtype.kind == "c" else 8):
        return x
    if isinstance(x, np.ndarray):
        return np.ascontiguousarray(x).reshape(-1).view(np.uint32)
    real = jnp.stack([x.real, x.imag], -1) if x.dtype.kind == "c" else x
    return real.reshape(-1).view(np.uint32)


def _unpack(x: Any, shape: Shape, dtype: np.dtype) -> Any:
    if x.dtype == dtype:
        return x
    if isinstance(x, np.ndarray) or dtype.kind != "c":
        return x.view(dtype).reshape(shape)
    parts = x.view(np.float64)  # JAX's own view computes `re + 1j * im`, which spoils an infinity.
    return lax.complex(parts[::2], parts[1::2]).reshape(shape)
