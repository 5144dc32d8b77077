"""Sample an ODE's parameters with NumPyro's NUTS, where SciPy's solver fails for some proposals.

The solution of y' = a y² - b y blows up where `a` is large, and is stiff where `b` is. With
`nan_on`, such a proposal is rejected, and the other chains in its batch go on.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import scipy.integrate
from numpyro.infer import MCMC, NUTS

import jaxops

TIMES, NOISE = np.linspace(0.25, 2, 8), 0.03
failures = []


class SolverError(Exception):
    pass


@jaxops.custom_op(signature="(2)->(8)", host_dtype=np.float64, nan_on=SolverError)
def trajectory(rates, *, ctx):
    (a, b), evaluations = rates, itertools.count()

    def rates_of_change(t, state):
        """Of `y`, and of its sensitivities to `a` and `b`."""
        y, in_a, in_b = state
        if not (abs(y) < 50 and a + b < 1e6) or next(evaluations) > 300:
            failures.append(rates)
            raise SolverError
        slope = 2 * a * y - b
        return a * y * y - b * y, slope * in_a + y * y, slope * in_b - y

    states = scipy.integrate.solve_ivp(rates_of_change, (0, 2), (1, 0, 0), t_eval=TIMES).y
    ctx.sensitivities = states[1:].T
    return states[0]


trajectory.def_jacobian(lambda ctx: ctx.sensitivities)


def model(measured):
    rates = numpyro.sample("rates", dist.LogNormal(jnp.zeros(2), 1).to_event(1))
    numpyro.sample("y", dist.Normal(trajectory(rates), NOISE, validate_args=False), obs=measured)


if __name__ == "__main__":
    truth = jnp.array([0.8, 1.2])
    measured = trajectory(truth) + NOISE * jax.random.normal(jax.random.key(0), TIMES.shape)
    mcmc = MCMC(
        NUTS(model, dense_mass=True, max_tree_depth=5),
        num_warmup=100,
        num_samples=100,
        num_chains=3,
        chain_method="vectorized",
        progress_bar=False,
    )
    mcmc.run(jax.random.key(1), measured)
    samples = mcmc.get_samples()["rates"]
    mean, spread = samples.mean(0), samples.std(0)
    print(f"rates: {mean} ± {spread} (true {truth}), with {len(failures)} failed solves")
    assert failures
    assert (abs(mean - truth) < 4 * spread).all()
    assert (spread < 0.3).all()
