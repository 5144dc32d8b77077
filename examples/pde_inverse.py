"""Fit a PDE's coefficient with Levenberg-Marquardt, and get error bars from the Hessian.

A rod is heated and held at zero at both ends: -(k u')' = f. From noisy temperatures `u`, recover
its conductivity `k`, which is constant on each of five pieces. SciPy solves the equation. JAX needs
only the equation itself and one more solve, so a whole Hessian shares one factorisation.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optimistix
import scipy.sparse
import scipy.sparse.linalg

import jaxops

PIECES, CELLS, NOISE = 5, 100, 1e-3
GRADIENT = CELLS * scipy.sparse.diags_array([1.0, -1.0], offsets=[0, -1], shape=(CELLS, CELLS - 1))


@jaxops.custom_op(signature="(cells),(nodes)->(nodes)", host_dtype=np.float64)
def temperatures(conductivity, heating, *, ctx):
    stiffness = GRADIENT.T @ scipy.sparse.diags_array(conductivity) @ GRADIENT
    ctx.lu = scipy.sparse.linalg.splu(stiffness.tocsc())
    return ctx.lu.solve(heating)


@temperatures.def_implicit
def _(u, conductivity, heating):
    flux = conductivity * jnp.diff(jnp.pad(u, 1)) * CELLS
    return -jnp.diff(flux) * CELLS - heating


@temperatures.def_solve
def _(rhs, transpose, ctx):
    return ctx.lu.solve(rhs, "T" if transpose else "N")


def simulate(log_conductivity):
    """Two experiments, as a batch: with one alone, `k` is not determined."""
    heating = jnp.stack([jnp.ones(CELLS - 1), jnp.linspace(-4, 4, CELLS - 1)])
    return temperatures(jnp.repeat(jnp.exp(log_conductivity), CELLS // PIECES), heating)


if __name__ == "__main__":
    truth = jnp.array([0.3, -0.4, 0.0, 0.5, -0.2])
    measured = simulate(truth) + NOISE * jax.random.normal(jax.random.key(0), (2, CELLS - 1))

    def misfit(guess, _=None):
        return (simulate(guess) - measured) / NOISE

    solver = optimistix.LevenbergMarquardt(rtol=1e-3, atol=1e-3)
    fitted = optimistix.least_squares(misfit, solver, jnp.zeros(PIECES)).value
    hessian = jax.jit(jax.hessian(lambda guess: jnp.sum(misfit(guess) ** 2) / 2))(fitted)
    errors = jnp.sqrt(jnp.diag(jnp.linalg.inv(hessian)))
    for value, error, true in zip(fitted, errors, truth, strict=True):
        print(f"log k = {value:+.3f} ± {error:.3f} (true {true:+.1f})")
    assert (abs(fitted - truth) < 4 * errors).all()
    assert (errors < 0.1).all()
