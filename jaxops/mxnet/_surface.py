"""The error for a part of MXNet that jaxops does not have."""

from collections.abc import Callable
from typing import NoReturn

DENSE_ONLY = "Sparse storage is out of scope: use dense arrays."

_REMEDIES = {
    name: remedy
    for names, remedy in {
        "sparse tostype cast_storage indices indptr CSRNDArray RowSparseNDArray": DENSE_ONLY,
        "rtc": "Run-time CUDA kernels are out of scope: write the kernel in NumPy.",
        "seed": "Pass key=jax.random.key(seed) to mx.nd.Custom.",
        "record pause attach_grad grad backward": "Differentiate with jax.grad, outside the class.",
        "sym symbol gluon mod module": "Build the model in JAX, around mx.nd.Custom.",
    }.items()
    for name in names.split()
}


def missing_from(owner: str) -> Callable[[str], NoReturn]:
    """A `__getattr__` that explains why a name is absent."""

    def missing(name: str) -> NoReturn:
        remedy = _REMEDIES.get(name, "Compute it in NumPy, from `.asnumpy()`.")
        raise AttributeError(
            f"`{owner}.{name}` is outside the part of MXNet that jaxops.mxnet supports. {remedy}"
        )

    return missing
