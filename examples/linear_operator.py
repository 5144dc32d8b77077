"""A linear operator: forward and its transpose are all that JAX needs.

With `linear`, the op has forward mode, `linear_transpose` and every higher order, so it can go
inside JAX's own solvers. Here conjugate gradients undo a SciPy blur.
"""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.signal

import jaxops

KERNEL = np.array([0.5, 0.3, 0.15, 0.05])


@jaxops.custom_op(linear=("signal",))
def blur(signal):
    return scipy.signal.lfilter(KERNEL, 1, signal)


@blur.def_backward
def _(grad):
    return scipy.signal.lfilter(KERNEL, 1, grad[::-1])[::-1]


@jax.jit
def deblur(blurred):
    transpose = jax.linear_transpose(blur, blurred)
    return jax.scipy.sparse.linalg.cg(lambda x: transpose(blur(x))[0], transpose(blurred)[0])[0]


if __name__ == "__main__":
    signal = jnp.sign(jnp.sin(jnp.arange(200) / 5))
    error = jnp.abs(deblur(blur(signal)) - signal).max()
    print(f"largest error after deblurring: {error:.1e}")
    assert error < 1e-3
