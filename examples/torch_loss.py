"""A PyTorch module as a loss inside a jitted JAX step.

JAX optimises an image until a PyTorch network sees in it the same features as in a target.
"""

import jax
import jax.numpy as jnp
import torch

from jaxops.torch import from_torch_module


class FeatureLoss(torch.nn.Module):
    """Ordinary PyTorch code. In real use, `features` would be a pretrained network."""

    def __init__(self):
        super().__init__()
        self.features = torch.nn.Sequential(
            torch.nn.Conv2d(1, 8, 3, padding=1),
            torch.nn.Tanh(),
            torch.nn.Conv2d(8, 8, 3, padding=1),
        )

    def forward(self, image, target):
        return (self.features(image) - self.features(target)).square().sum()


torch.manual_seed(0)

# `feature_loss` is a pure JAX function, and `params` a dict of JAX arrays.
# The third result holds buffers such as BatchNorm's statistics; this module has none.
feature_loss, params, _ = from_torch_module(FeatureLoss())

y, x = jnp.mgrid[-1:1:32j, -1:1:32j]
target = (x**2 + y**2 < 0.5).astype(jnp.float32).reshape(1, 1, 32, 32)


def objective(logits):
    image = jax.nn.sigmoid(logits)  # JAX differentiates this line,
    return feature_loss(params, image, target)  # and PyTorch's autograd this one.


@jax.jit
def step(logits):
    loss, gradient = jax.value_and_grad(objective)(logits)
    return logits - 4.0 * gradient, loss


logits = jnp.zeros_like(target)
for count in range(201):
    logits, loss = step(logits)
    if count % 50 == 0:
        print(f"step {count:3d}  loss {loss:.4f}")

recovered = jnp.mean((logits > 0) == (target > 0))
print(f"{recovered:.1%} of the target's pixels recovered")
assert recovered > 0.99
