"""Other ways to call NumPy from JAX, for a function whose result is shaped as its last input."""

from typing import Any

import jax
import numpy as np

from benchmarks.ways import Function


def _callback(fn: Function, like: Any, args: Any, vmap_method: str) -> Any:
    def on_host(*args: Any) -> Any:
        return fn(*jax.tree.map(np.asarray, args))

    structs = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), like)
    return jax.pure_callback(on_host, structs, *args, vmap_method=vmap_method)


def hand_written(
    forward: Function, backward: Function, vmap_method: str = "sequential"
) -> Function:
    """`pure_callback` in a `custom_vjp`. `backward(grad, *inputs)` returns a tuple."""

    @jax.jit  # Or each eager call would compile.
    def value(*args: Any) -> Any:
        return _callback(forward, args[-1], args, vmap_method)

    @jax.jit
    def gradients(args: Any, grad: Any) -> Any:
        return _callback(backward, args, (grad, *args), vmap_method)

    op = jax.custom_vjp(value)
    op.defvjp(lambda *args: (value(*args), args), gradients)
    return op


def hand_written_jvp(forward: Function, tangent: Function) -> Function:
    """`pure_callback` in a `custom_jvp`, for one input."""
    op = jax.custom_jvp(lambda x: _callback(forward, x, (x,), "sequential"))
    op.defjvps(lambda t, _, x: _callback(tangent, x, (t, x), "sequential"))
    return op


def bound(forward: Function, backward: Function, tangent: Any, can_batch: bool = False) -> Function:
    """JAXbind's op. Its functions take `(out, args, kwargs)`, and write into `out`."""
    import jaxbind

    def result(*args: Any, batch_axes: Any = None) -> Any:
        return [(args[-1].shape, args[-1].dtype, batch_axes and batch_axes[-1][0])]

    def gradients(*args: Any, batch_axes: Any = None) -> Any:
        return [(x.shape, x.dtype, batch_axes and batch_axes[-1][0]) for x in args[:-1]]

    op = jaxbind.get_nonlinear_call(
        forward, (tangent, backward), result, gradients, func_can_batch=can_batch
    )
    return lambda *args: op(*args)[0]
