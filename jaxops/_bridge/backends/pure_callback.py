"""The backend that every platform has. It copies each array to the host and back."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.interpreters import mlir

from jaxops._bridge.backends.base import Request
from jaxops._bridge.backends.callbacks import callback
from jaxops._bridge.plan import Shape


def takes(request: Request) -> bool:
    return True


def lower(request: Request, operands: Sequence[Any]) -> Sequence[Any]:
    return mlir.lower_fun(functools.partial(_call, request))(request.ctx, *operands)


def _call(request: Request, *operands: jax.Array) -> list[jax.Array]:
    plan, shapes, run = request.plan, request.shapes, callback(request)
    dtypes = [x.spec.dtype for x in plan.operands]
    result_shapes, result_dtypes = plan.result_shapes(shapes), [y.spec.dtype for y in plan.results]

    def on_host(*packed: Any) -> list[np.ndarray]:
        results = list(map(np.empty, result_shapes, result_dtypes))
        run(None, *map(_unpack, map(np.asarray, packed), shapes, dtypes), *results)
        return list(map(_pack, results))

    results = map(jax.ShapeDtypeStruct, result_shapes, result_dtypes)
    structs = [jax.eval_shape(_pack, result) for result in results]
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
    is_wide = x.dtype.itemsize >= (16 if x.dtype.kind == "c" else 8)
    return x.reshape(-1).view(np.uint32) if is_wide else x


def _unpack(x: Any, shape: Shape, dtype: np.dtype) -> Any:
    return x if x.dtype == dtype else x.view(dtype).reshape(shape)
