"""The options of `custom_op`, checked."""

import dataclasses
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxops._bridge.declare.signature import Signature
from jaxops._bridge.plan import Convention
from jaxops._core.dtypes import DType


@dataclasses.dataclass(frozen=True)
class Options:
    signature: Signature | None
    out_dtype: np.dtype | tuple[np.dtype | None, ...] | None
    infer: Callable[..., Any] | None
    vectorized: bool
    host_dtype: np.dtype | None
    zero_copy: bool
    linear: tuple[str, ...]
    thread_safe: bool
    executor: ThreadPoolExecutor | None
    max_saved: int | None
    transport: str

    def __post_init__(self) -> None:
        if self.infer is not None and not callable(self.infer):
            raise TypeError(
                f"infer={self.infer!r} is not callable. Pass a function from the inputs' "
                "ShapeDtypeStructs to the results'."
            )
        if self.infer is not None and self.out_dtype is not None:
            raise ValueError("`infer` already gives the results' dtypes. Remove `out_dtype`.")
        if self.signature and isinstance(self.out_dtype, tuple):
            dtypes, results = len(self.out_dtype), len(self.signature.results)
            if dtypes != results:
                raise ValueError(
                    f"out_dtype has {dtypes} dtypes and the signature {results} results. "
                    "Give one dtype, or one for each result."
                )
        if self.host_dtype is not None and not jnp.issubdtype(self.host_dtype, jnp.floating):
            raise ValueError(
                f"host_dtype={self.host_dtype} is not a real floating type. Use np.float64, say; "
                "complex arrays then arrive as complex128."
            )
        if self.host_dtype is not None and self.zero_copy:
            raise ValueError("`host_dtype` copies and `zero_copy` does not. Choose one.")
        if self.executor is not None and not isinstance(self.executor, ThreadPoolExecutor):
            raise TypeError(
                f"executor={self.executor!r} cannot share this process's arrays. "
                "Pass a concurrent.futures.ThreadPoolExecutor."
            )
        if self.max_saved is not None and (type(self.max_saved) is not int or self.max_saved < 0):
            raise ValueError(f"max_saved={self.max_saved!r} must be an integer of at least 0.")
        if self.transport not in ("auto", "pure_callback"):
            raise ValueError(f"transport={self.transport!r} must be 'auto' or 'pure_callback'.")

    @property
    def convention(self) -> Convention:
        return Convention(self.vectorized, self.host_dtype, self.zero_copy)


def parse_dtype(option: str, value: Any) -> np.dtype | None:
    """A NumPy dtype, or `None` for the default."""
    if value is None or isinstance(value, DType):
        return DType.of(value).numpy
    try:
        dtype = np.dtype(value)
    except TypeError:
        dtype = np.dtype(object)
    if not (jnp.issubdtype(dtype, jnp.number) or dtype.kind == "b"):
        raise TypeError(f"{option}={value!r} is not a numeric dtype. Use np.float32, say.")
    return dtype
