"""Train a small MobileNet with and without `jaxops.accelerate`, and print both step times.

The model is ordinary JAX. It learns which way a patch of noisy stripes runs.
"""

import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxops

BATCH, SIDE, CLASSES, STEPS = 16, 32, 4, 25
KERNELS = [(3, 3, 1, 16), *[(1, 1, 16, 64), (3, 3, 1, 64), (1, 1, 64, 16)] * 2, (16, CLASSES)]


def convolve(x, kernel):
    """A convolution, which is depthwise where the kernel is narrower than `x`, and a batch norm."""
    groups, layout = x.shape[-1] // kernel.shape[2], ("NHWC", "HWIO", "NHWC")
    y = jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, layout, groups)
    return jax.nn.standardize(y, (0, 1, 2))


def loss(kernels, images, labels):
    stem, *blocks, head = kernels
    x = jax.nn.relu6(convolve(images, stem))
    for expand, depthwise, project in zip(blocks[::3], blocks[1::3], blocks[2::3], strict=True):
        x = x + convolve(
            jax.nn.relu6(convolve(jax.nn.relu6(convolve(x, expand)), depthwise)), project
        )
    return optax.softmax_cross_entropy_with_integer_labels(x.mean((1, 2)) @ head, labels).mean()


def stripes(rng):
    labels, (rows, columns) = rng.integers(CLASSES, size=BATCH), np.indices((SIDE, SIDE))
    angles = labels[:, None, None] * np.pi / CLASSES
    waves = np.sin(rows * np.cos(angles) + columns * np.sin(angles))
    return np.float32(waves + rng.normal(0, 0.5, waves.shape))[..., None], labels


def train(loss):
    """The last loss, and the median time of a step."""
    rng, optimizer = np.random.default_rng(0), optax.adam(0.02)
    kernels = [jnp.asarray(rng.normal(0, 0.3, shape), np.float32) for shape in KERNELS]

    @jax.jit
    def step(kernels, state, batch):
        value, gradients = jax.value_and_grad(loss)(kernels, *batch)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(kernels, updates), state, value

    state, seconds = optimizer.init(kernels), []
    for _ in range(STEPS):
        batch, start = stripes(rng), time.perf_counter()
        kernels, state, value = jax.block_until_ready(step(kernels, state, batch))
        seconds.append(time.perf_counter() - start)
    return value, statistics.median(seconds)


if __name__ == "__main__":
    for name, version in (("JAX", loss), ("accelerate", jaxops.accelerate(loss))):
        value, seconds = train(version)
        print(f"{name:>10}: {seconds * 1e3:6.1f} ms a step, final loss {value:.3f}")
        assert value < 0.2
