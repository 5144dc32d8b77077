"""Arrays as one real vector, in which each complex number is its real and imaginary parts."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._core.linear import Arrays


def as_real_vector(arrays: Arrays) -> jax.Array:
    parts = [jnp.stack([x.real, x.imag], -1) if jnp.iscomplexobj(x) else x for x in arrays]
    dtype = np.float64 if any(x.dtype == np.float64 for x in parts) else np.float32
    return jnp.concatenate([x.astype(dtype).ravel() for x in parts])


def from_real_vector(vector: jax.Array, like: Arrays) -> list[jax.Array]:
    ends = np.cumsum([x.size * (2 if jnp.iscomplexobj(x) else 1) for x in like])
    return [
        (lax.complex(*part.reshape(-1, 2).T) if jnp.iscomplexobj(x) else part)
        .reshape(x.shape)
        .astype(x.dtype)
        for part, x in zip(jnp.split(vector, ends[:-1]), like, strict=True)
    ]
