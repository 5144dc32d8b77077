"""`mx.nd.sparse`: those of its functions that take dense arrays, where they are `mx.nd`'s."""

from typing import Any

from jaxops.mxnet import ndarray
from jaxops.mxnet._surface import DENSE_ONLY

__all__ = """
ElementWiseSum abs add add_n arccos arccosh arcsin arcsinh arctan arctanh broadcast_add
broadcast_div broadcast_minus broadcast_mul broadcast_plus broadcast_sub cbrt ceil clip concat cos
cosh degrees divide dot elemwise_add elemwise_div elemwise_mul elemwise_sub exp expm1 fix floor
gamma gammaln log log10 log1p log2 make_loss mean multiply negative norm radians relu rint round
rsqrt sigmoid sign sin sinh slice sqrt square stop_gradient subtract sum tan tanh trunc where
zeros_like
""".split()  # noqa: SIM905


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"`mx.nd.sparse.{name}` is not supported. {DENSE_ONLY}")
    return getattr(ndarray, name)
