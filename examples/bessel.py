"""A special function with derivatives of every order.

The backward rule is written in JAX and calls the op itself, so JAX can differentiate it again.
"""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

import jaxops


@jaxops.custom_op(vectorized=True, host_dtype=np.float64)
def bessel_j(x, *, order):
    return scipy.special.jv(order, x)


@bessel_j.def_backward(traced=True)
def _(grad, x, order):
    return grad * (bessel_j(x, order=order - 1) - bessel_j(x, order=order + 1)) / 2


def j1(x):
    return bessel_j(x, order=1)


@jax.jit
@jax.vmap
def newton_step(x):
    return x - jax.grad(j1)(x) / jax.hessian(j1)(x)


if __name__ == "__main__":
    x = jnp.array([2.0, 5.0, 8.5])
    for _ in range(5):
        x = newton_step(x)
    print("turning points of J1:", x)
    np.testing.assert_allclose(x, scipy.special.jnp_zeros(1, 3), rtol=1e-6)
