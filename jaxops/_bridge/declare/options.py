"""The options of `custom_op`, checked."""

import dataclasses
import importlib.util
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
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
    executor: Executor | None
    max_saved: int | None
    transport: str
    nan_on: tuple[type[Exception], ...]
    static_argnames: tuple[str, ...]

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
        if self.executor is not None and not isinstance(self.executor, Executor):
            raise TypeError(
                f"executor={self.executor!r} is not a concurrent.futures.Executor. Pass one, such "
                "as a ThreadPoolExecutor, a ProcessPoolExecutor or Dask's client.get_executor()."
            )
        is_local = self.executor is None or isinstance(self.executor, ThreadPoolExecutor)
        if not is_local and importlib.util.find_spec("cloudpickle") is None:
            raise ImportError(
                "an executor that is not a thread pool needs cloudpickle. "
                "Install it with: pip install cloudpickle"
            )
        if not all(isinstance(x, type) and issubclass(x, Exception) for x in self.nan_on):
            raise TypeError(
                f"nan_on={self.nan_on!r} must be a subclass of Exception, or a tuple of them."
            )
        if self.max_saved is not None and (type(self.max_saved) is not int or self.max_saved < 0):
            raise ValueError(f"max_saved={self.max_saved!r} must be an integer of at least 0.")
        if self.transport not in ("auto", "pure_callback"):
            raise ValueError(f"transport={self.transport!r} must be 'auto' or 'pure_callback'.")

    @property
    def convention(self) -> Convention:
        return Convention(self.vectorized, self.host_dtype, self.zero_copy, self.nan_on)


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
