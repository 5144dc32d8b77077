"""Element types: MXNet's codes for them, and what several modules ask of one."""

import enum
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


class DType(enum.IntEnum):
    """An element type, numbered as MXNet numbers it. Any other type is `UNKNOWN`."""

    UNKNOWN = -1
    FLOAT32 = 0
    FLOAT64 = 1
    FLOAT16 = 2
    UINT8 = 3
    INT32 = 4
    INT8 = 5
    INT64 = 6
    BOOL = 7
    INT16 = 8
    UINT16 = 9
    UINT32 = 10
    UINT64 = 11
    BFLOAT16 = 12

    @property
    def numpy(self) -> np.dtype | None:
        """The NumPy dtype, or `None` for `UNKNOWN`."""
        return None if self is DType.UNKNOWN else jnp.dtype(self.name.lower())

    @property
    def itemsize(self) -> int:
        """Bytes in one element, or 0 for `UNKNOWN`."""
        return 0 if self.numpy is None else self.numpy.itemsize

    @classmethod
    def of(cls, x: Any) -> "DType":
        """The member for a code, a name, a dtype or an array; `UNKNOWN` for anything else."""
        if isinstance(x, int | np.integer) and not isinstance(x, bool):
            return cls(int(x))
        if isinstance(x, str) and x.upper() in cls.__members__:
            return cls[x.upper()]
        if x is None:  # NumPy would read it as float64.
            return cls.UNKNOWN
        try:
            dtype = np.dtype(x if isinstance(x, type) else getattr(x, "dtype", x))
        except (TypeError, ValueError, SyntaxError):
            return cls.UNKNOWN
        return cls.__members__.get(dtype.name.upper(), cls.UNKNOWN)

    @classmethod
    def _missing_(cls, value: object) -> "DType":
        return cls.UNKNOWN


def is_key(dtype: Any) -> bool:
    return not isinstance(dtype, np.dtype) and jnp.issubdtype(dtype, jax.dtypes.prng_key)


def in_double(x: Any) -> np.ndarray:
    """A copy on the host, in float64 or complex128."""
    x = np.asarray(x)
    return x.astype(complex if x.dtype.kind == "c" else float)
