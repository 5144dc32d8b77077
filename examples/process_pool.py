"""Aim a batch of throws with a pure-Python simulator, on several processes.

To run it on a Dask cluster instead, change the one line that makes the executor.
"""

import math
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import jax
import jax.numpy as jnp

import jaxops


def distance(speed, angle):
    """How far a ball flies against air resistance."""
    x, y, vx, vy, dt = 0.0, 0.0, speed * math.cos(angle), speed * math.sin(angle), 1e-3
    while y + vy * dt >= 0:
        x, y, drag = x + vx * dt, y + vy * dt, 0.02 * math.hypot(vx, vy) * dt
        vx, vy = vx - drag * vx, vy - drag * vy - 9.81 * dt
    return x - y * vx / vy


def aim(executor):
    throw = jaxops.custom_op(distance, signature="(),()->()", host_dtype=float, executor=executor)
    throw.def_numeric_gradient()
    targets, speeds = jnp.linspace(10, 40, 16), jnp.full(16, 15.0)

    @jax.jit
    def newton_step(speeds):
        reached, slopes = jax.jvp(lambda speeds: throw(speeds, 0.7), [speeds], [jnp.ones(16)])
        return speeds + (targets - reached) / slopes

    for _ in range(4):
        speeds = newton_step(speeds)
    miss = abs(throw(speeds, 0.7) - targets).max()
    print(f"the worst of {len(targets)} throws misses by {miss:.1e} m")
    assert miss < 1e-3


if __name__ == "__main__":
    # On Dask: executor = distributed.Client(...).get_executor()
    executor = ProcessPoolExecutor(2, multiprocessing.get_context("spawn"))
    with executor:
        aim(executor)
