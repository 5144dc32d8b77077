"""Fit a PDE's coefficient through a sparse solve.

A rod is heated evenly and held at zero at both ends: -(k u')' = 1. From its temperatures `u`,
recover its conductivity `k`. The factorisation stays on `ctx`, so a gradient costs one more solve.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.sparse
import scipy.sparse.linalg

import jaxops

CELLS = 64
# From the inner nodes' temperatures to each cell's gradient. It is passed as a static parameter.
GRADIENT = CELLS * scipy.sparse.diags_array([1.0, -1.0], offsets=[0, -1], shape=(CELLS, CELLS - 1))


@jaxops.custom_op(signature="(cells),(nodes)->(nodes)", host_dtype=np.float64)
def temperatures(conductivity, heating, *, gradient, ctx):
    stiffness = gradient.T @ scipy.sparse.diags_array(conductivity) @ gradient
    ctx.lu = scipy.sparse.linalg.splu(stiffness.tocsc())
    ctx.u = ctx.lu.solve(heating)  # In float64, where `output` would have been rounded.
    return ctx.u


@temperatures.def_backward
def _(grad, gradient, ctx):
    adjoint = ctx.lu.solve(grad)
    return -(gradient @ adjoint) * (gradient @ ctx.u), adjoint


def simulate(log_conductivity):
    """Two experiments, as a batch: with one alone, `k` is not determined."""
    heating = jnp.stack([jnp.ones(CELLS - 1), jnp.linspace(-4, 4, CELLS - 1)])
    return temperatures(jaxops.exp(log_conductivity), heating, gradient=GRADIENT)


if __name__ == "__main__":
    truth = jnp.sin(jnp.linspace(0, 6, CELLS)) / 2
    measured = simulate(truth)
    optimizer = optax.adam(0.05)

    def misfit(guess):
        return jaxops.mse_criterion(jnp.diff(simulate(guess)), jnp.diff(measured)) * CELLS**2

    def step(carry, _):
        guess, state = carry
        updates, state = optimizer.update(jax.grad(misfit)(guess), state)
        return (optax.apply_updates(guess, updates), state), None

    start = jnp.zeros(CELLS)
    (fitted, _), _ = jax.lax.scan(step, (start, optimizer.init(start)), length=300)
    error = jnp.abs(fitted - truth).max()
    print(f"largest error in log k: {error:.1e}")
    assert error < 0.01
