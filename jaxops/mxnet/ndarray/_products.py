"""Products of matrices."""

import numpy as np

from jaxops.mxnet.ndarray._function import function


@function
def dot(
    lhs: np.ndarray, rhs: np.ndarray, transpose_a: bool = False, transpose_b: bool = False
) -> np.ndarray:
    """The sum over the last axis of `lhs` and the first of `rhs`; a flag takes the other end."""
    return np.tensordot(lhs, rhs, (0 if transpose_a else -1, -1 if transpose_b else 0))


@function
def batch_dot(
    lhs: np.ndarray, rhs: np.ndarray, transpose_a: bool = False, transpose_b: bool = False
) -> np.ndarray:
    """The product of each pair of matrices in two batches."""
    return _product(lhs, rhs, transpose_a, transpose_b)


@function
def gemm2(
    A: np.ndarray,
    B: np.ndarray,
    transpose_a: bool = False,
    transpose_b: bool = False,
    alpha: float = 1.0,
) -> np.ndarray:
    """`alpha * A @ B`, on the last two axes."""
    return float(alpha) * _product(A, B, transpose_a, transpose_b)


@function
def gemm(
    A: np.ndarray,
    B: np.ndarray,
    C: np.ndarray,
    transpose_a: bool = False,
    transpose_b: bool = False,
    alpha: float = 1.0,
    beta: float = 1.0,
) -> np.ndarray:
    """`alpha * A @ B + beta * C`, on the last two axes."""
    return float(alpha) * _product(A, B, transpose_a, transpose_b) + float(beta) * C


def _product(a: np.ndarray, b: np.ndarray, transpose_a: bool, transpose_b: bool) -> np.ndarray:
    return (a.mT if transpose_a else a) @ (b.mT if transpose_b else b)
