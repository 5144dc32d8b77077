"""`mx.nd.linalg`."""

from jaxops.mxnet._surface import missing_from
from jaxops.mxnet.ndarray._products import gemm, gemm2

__all__ = ["gemm", "gemm2"]

__getattr__ = missing_from("mx.nd.linalg")
