"""The static parameters of one call."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxops._bridge.captured import holds_tracer, is_eager

_PLAIN = (bool, int, str, bytes, type(None), np.dtype)


class Statics(Mapping[str, Any]):
    """Compared by type and value, or by identity where a value cannot be hashed."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._values = values
        self.plain = True
        """Whether a cache may hold these without keeping any object of the user's alive."""
        self._key = tuple([(name, self._key_of(name, value)) for name, value in values.items()])

    def _key_of(self, name: str, value: Any) -> object:
        if isinstance(value, _PLAIN):
            return type(value), value
        if isinstance(value, float | complex | np.number | np.bool_):
            return type(value), value if value and value == value else repr(value)  # -0.0 and NaN
        if isinstance(value, tuple):
            return type(value), tuple([self._key_of(name, item) for item in value])
        if _holds_jax_array(value) or (not is_eager() and holds_tracer(value)):
            raise TypeError(
                f"the keyword `{name}` holds a JAX array. Keywords are static, so it could be "
                "neither traced nor differentiated. Make it a positional parameter, or pass a "
                "Python number or a NumPy array."
            )
        self.plain = self.plain and isinstance(value, type)
        try:
            hash(value)
        except TypeError:
            return id(value)
        return type(value), value

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Statics) and self._key == other._key


def _holds_jax_array(value: Any) -> bool:
    if isinstance(value, dict):  # JAX could not flatten one whose keys do not sort.
        return any(map(_holds_jax_array, value.values()))
    if isinstance(value, list | tuple):
        return any(map(_holds_jax_array, value))
    return isinstance(value, jax.Array)
