"""Checking one array that user code returned against what the op declares."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxops._bridge.call import Call
from jaxops._bridge.layout import Spec
from jaxops._bridge.signature import Shape

_KINDS = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)


def kind_of(dtype: Any) -> int | None:
    """Rank among bool, integer, float and complex. A cast to a lower kind loses information."""
    if dtype.kind in "biufc":
        return "b.fc".find(dtype.kind) if dtype.kind in "bfc" else 1
    return next((rank for rank, kind in enumerate(_KINDS) if jnp.issubdtype(dtype, kind)), None)


class Expected:
    """What one result must be."""

    def __init__(self, call: Call, spec: Spec, batch: Shape) -> None:
        self.shape, self.dtype = (*batch, *spec.shape), spec.dtype
        self._kind, self._batch = call.rule.kind, batch
        noun = {"forward": "", "backward": "the gradient of ", "tangent": "the tangent of "}
        self._subject = f"{call.where}: {noun[self._kind]}{spec.label}"

    def on_host(self, value: Any) -> np.ndarray:
        """`value` as a NumPy array that can be assigned to the result without loss or broadcast."""
        array = self._converted(value, np.asarray)
        narrows = array.dtype != self.dtype and kind_of(self.dtype) == 1 and array.size
        if narrows and not np.can_cast(array.dtype, self.dtype):
            limits, low, high = jnp.iinfo(self.dtype), int(array.min()), int(array.max())
            if low < limits.min or high > limits.max:
                raise OverflowError(
                    f"{self._subject} holds {low if low < limits.min else high}, which does not "
                    f"fit {self.dtype}. Declare a wider `out_dtype`; 64 bits need jax_enable_x64."
                )
        return array

    def traced(self, value: Any) -> jnp.ndarray:
        return self._converted(value, jnp.asarray).astype(self.dtype)

    def _converted(self, value: Any, asarray: Any) -> Any:
        if value is None:
            remedy = "Return it." if self._kind == "forward" else "It is needed: return an array."
            raise TypeError(f"{self._subject} is None. {remedy}")
        if isinstance(value, np.ma.MaskedArray):
            raise TypeError(f"{self._subject} has a mask, which would be lost. Use `.filled()`.")
        try:
            array = asarray(value)
        except ValueError as error:
            raise ValueError(f"{self._subject} is not a rectangular array: {error}") from None
        kind, declared = kind_of(array.dtype), kind_of(self.dtype)
        if kind is None or declared is None:
            raise TypeError(
                f"{self._subject} is a {type(value).__name__} that NumPy reads as {array.dtype}. "
                "Return a dense array of numbers that fit 64 bits."
            )
        if array.shape != self.shape:
            raise ValueError(
                f"{self._subject} has shape {array.shape}, not {self.shape}. {self._shape_remedy()}"
            )
        if kind > declared and array.size:
            remedy = "Declare it with `out_dtype`, or convert it."
            raise TypeError(
                f"{self._subject} has dtype {array.dtype}, which {self.dtype} cannot hold. "
                + (remedy if self._kind == "forward" else "Return its real part.")
            )
        return array

    def _shape_remedy(self) -> str:
        if self._batch:
            return f"A vectorized op returns the full batch, {self._batch}, for shared inputs too."
        if self._kind == "forward":
            return "Return that shape, or declare the right one with `signature` or `infer`."
        if self._kind == "tangent":
            return "Return that shape. The first parameter is a tuple, even for one input."
        return "Return that shape; nothing is broadcast or summed."
