"""MXNet's `CustomOp` protocol under JAX: `import jaxops.mxnet as mx`."""

from jaxops.mxnet import autograd, ndarray, operator
from jaxops.mxnet import ndarray as nd
from jaxops.mxnet._surface import missing_from
from jaxops.mxnet.context import Context, cpu, current_context, gpu
from jaxops.mxnet.ndarray import random

__all__ = [
    "Context",
    "autograd",
    "cpu",
    "current_context",
    "gpu",
    "nd",
    "ndarray",
    "operator",
    "random",
]

__getattr__ = missing_from("mx")
