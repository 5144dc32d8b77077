"""Soft dynamic time warping in Numba, which XLA calls as native code.

The recurrence is a double loop, which suits Numba and not `lax.scan`. A Numba op has no `ctx`, so
forward returns its table as a second result, and backward reads it from `output`.
"""

import functools
import timeit

import jax
import jax.numpy as jnp
import numba
import numpy as np

import jaxops


@jaxops.custom_op(signature="(n),(m)->(),(n,m,3)")
@numba.njit
def align(a, b, *, gamma=1.0):
    """The cost, and for each cell the shares that come from the diagonal, above and the left."""
    cost = np.full((len(a) + 1, len(b) + 1), np.inf)
    cost[0, 0] = 0
    shares = np.empty((len(a), len(b), 3), a.dtype)
    for i in range(len(a)):
        for j in range(len(b)):
            ways = cost[i, j], cost[i, j + 1], cost[i + 1, j]
            best, total = min(ways), 0.0
            for k in range(3):
                shares[i, j, k] = np.exp(np.float32((best - ways[k]) / gamma))
                total += shares[i, j, k]
            for k in range(3):
                shares[i, j, k] /= total
            cost[i + 1, j + 1] = (a[i] - b[j]) ** 2 + best - gamma * np.log(total)
    return cost[-1, -1], shares


@align.def_backward
@numba.njit
def _(grad, a, b, output):
    shares, grad_a, grad_b = output[1], np.zeros_like(a), np.zeros_like(b)
    flow = np.zeros((len(a) + 1, len(b) + 1))
    flow[-1, -1] = grad[0].item()
    for i in range(len(a) - 1, -1, -1):
        for j in range(len(b) - 1, -1, -1):
            here = flow[i + 1, j + 1]
            flow[i, j] += here * shares[i, j, 0]
            flow[i, j + 1] += here * shares[i, j, 1]
            flow[i + 1, j] += here * shares[i, j, 2]
            grad_a[i] += 2 * here * (a[i] - b[j])
            grad_b[j] -= 2 * here * (a[i] - b[j])
    return grad_a, grad_b


def soft_dtw(a, b, gamma=1.0):
    return align(a, b, gamma=gamma)[0]  # The table is backward's alone, and has no gradient.


def soft_dtw_scan(a, b, gamma=1.0):
    far = 1e9  # Infinity would make the gradient NaN.

    def cell(left, column):
        diagonal, above, distance = column
        cost = distance - gamma * jax.nn.logsumexp(-jnp.stack([diagonal, above, left]) / gamma)
        return cost, cost

    def row(above, value):
        _, costs = jax.lax.scan(cell, far, (above[:-1], above[1:], (value - b) ** 2))
        return jnp.pad(costs, (1, 0), constant_values=far), None

    return jax.lax.scan(row, jnp.full(len(b) + 1, far).at[0].set(0), a)[0][-1]


def loss_and_gradient(distance):
    return jax.jit(jax.value_and_grad(lambda a, b: jax.vmap(distance)(a, b).mean()))


if __name__ == "__main__":
    a, b = np.random.default_rng(0).standard_normal((2, 8, 128), np.float32)
    results = []
    for name, distance in (("Numba", soft_dtw), ("lax.scan", soft_dtw_scan)):
        step = functools.partial(loss_and_gradient(distance), a, b)
        results.append(step())
        seconds = min(timeit.repeat(lambda step=step: jax.block_until_ready(step()), number=1))
        print(f"{name:>8}: loss {results[-1][0]:.3f} and its gradient in {seconds * 1e3:.1f} ms")
    np.testing.assert_allclose(results[0][1], results[1][1], atol=1e-3)
