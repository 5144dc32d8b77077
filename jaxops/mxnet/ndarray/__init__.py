"""`mx.nd`: `Custom`, and the functions of NDArrays that operator classes use, on NumPy."""

# ruff: noqa: F401, F403
from jaxops.mxnet._custom import Custom
from jaxops.mxnet._surface import defined_in, missing_from
from jaxops.mxnet.ndarray import linalg, random, sparse
from jaxops.mxnet.ndarray._array import NDArray
from jaxops.mxnet.ndarray._creation import *
from jaxops.mxnet.ndarray._elementwise import *
from jaxops.mxnet.ndarray._indexing import *
from jaxops.mxnet.ndarray._layers import *
from jaxops.mxnet.ndarray._ordering import *
from jaxops.mxnet.ndarray._products import batch_dot, dot
from jaxops.mxnet.ndarray._reductions import *
from jaxops.mxnet.ndarray._shapes import *

linalg_gemm = linalg.gemm
linalg_gemm2 = linalg.gemm2

__all__ = ["Custom", "linalg", "random", "sparse"]
__all__ += defined_in(globals())

__getattr__ = missing_from("mx.nd")
