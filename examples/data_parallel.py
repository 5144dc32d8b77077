"""Data-parallel training through a custom op, in several processes on this machine.

On an explicit mesh each device runs the op on its own rows, and JAX sums the weights' gradient.
`--processes 1` gives the same result from one process.
"""

import argparse
import socket
import subprocess
import sys

import jax
import numpy as np
import scipy.special
from jax import P

import jaxops


@jaxops.custom_op(signature="(n),(n)->()")
def probit(weights, features):
    return scipy.special.ndtr(weights @ features)


@probit.def_backward
def _(grad, weights, features):
    slope = grad * np.exp(-((weights @ features) ** 2) / 2) / np.sqrt(2 * np.pi)
    return slope * features, slope * weights


@jax.jit
def step(weights, features, labels):
    def loss(weights):
        return jaxops.mse_criterion(probit(weights, features), labels)

    return weights - 2 * jax.grad(loss)(weights)


def train():
    features = np.random.default_rng(0).standard_normal((64, 3), np.float32)
    labels = scipy.special.ndtr(features @ np.float32([1, -0.5, 0.25]))
    mesh = jax.make_mesh((jax.device_count(),), ("rows",), (jax.sharding.AxisType.Explicit,))
    with jax.set_mesh(mesh):
        features, labels = jax.device_put((features, labels), P("rows"))
        weights = jax.device_put(np.zeros(3, np.float32), P())
        for _ in range(100):
            weights = step(weights, features, labels).block_until_ready()
    if jax.process_index() == 0:
        print("weights:", *np.asarray(weights))


def launch(processes):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, __file__, f"--processes={processes}", f"--coordinator={address}"]
    workers = [subprocess.Popen([*command, f"--rank={rank}"]) for rank in range(processes)]
    sys.exit(any([worker.wait() for worker in workers]))  # noqa: C419  (wait for all of them)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=2, choices=(1, 2, 4))
    parser.add_argument("--coordinator", help=argparse.SUPPRESS)
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    if options.coordinator:
        jax.distributed.initialize(
            options.coordinator,
            options.processes,
            options.rank,
            coordinator_bind_address=options.coordinator,
            cluster_detection_method="deactivate",
            initialization_timeout=60,
        )
    elif options.processes > 1:
        launch(options.processes)
    train()
