"""Gufunc signatures such as `(m,n),(n)->(m)`."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

from jaxops._bridge.plan import Shape

Core = tuple[str | int, ...]

_DIM = r"\s*(?:[A-Za-z_]\w*|\d{1,18})\s*"
_CORE = rf"\s*\((?:{_DIM}(?:,{_DIM})*|\s*)\)\s*"
_CORES = rf"{_CORE}(?:,{_CORE})*"
_SIGNATURE = re.compile(rf"({_CORES})->({_CORES})", re.ASCII)


@dataclasses.dataclass(frozen=True)
class Signature:
    """The core dimensions of each input and result: names, or fixed sizes."""

    inputs: tuple[Core, ...]
    results: tuple[Core, ...]

    @classmethod
    def parse(cls, text: str) -> "Signature":
        match = _SIGNATURE.fullmatch(text) if isinstance(text, str) else None
        if match is None:
            raise ValueError(
                f"signature={text!r} is not valid. Write each input's and result's core "
                "dimensions, as names or sizes, in parentheses: '(m,n),(n)->(m)' or '(),()->()'."
            )
        return cls(*map(_parse_cores, match.groups()))


def _parse_cores(text: str) -> tuple[Core, ...]:
    return tuple(
        tuple(int(dim) if dim.isdigit() else dim for dim in re.findall(r"\w+", core))
        for core in re.findall(r"\(([^)]*)\)", text)
    )


def describe(core: Core) -> str:
    return f"({','.join(map(str, core))})"


class Sizes:
    """The size that each named dimension has in one call."""

    def __init__(self) -> None:
        self._known: dict[str | int, tuple[int, str]] = {}

    def match(self, label: str, shape: Shape, core: Core) -> Shape:
        """Check `shape` against `core` and what came before, and return its batch axes."""
        split = len(shape) - len(core)
        found = f"{label} has shape {shape}, but the signature gives it {describe(core)}"
        if split < 0:
            raise ValueError(f"{found}. Pass an array with at least {len(core)} dimensions.")
        for dim, size in zip(core, shape[split:], strict=True):
            if isinstance(dim, int):
                if size != dim:
                    raise ValueError(f"{found}. Its last axes must have those sizes.")
                continue
            expected, source = self._known.setdefault(dim, (size, label))
            if size != expected:
                raise ValueError(
                    f"{found}, and {dim} is {expected} in {source}. Make the two sizes agree."
                )
        return shape[:split]

    def resolve(self, core: Core, statics: Mapping[str, Any]) -> Shape:
        """A result's shape. A name that no input has is read from the static parameters."""
        return tuple(self._size(dim, statics) for dim in core)

    def _size(self, dim: str | int, statics: Mapping[str, Any]) -> int:
        if isinstance(dim, int):
            return dim
        if dim in self._known:
            return self._known[dim][0]
        size = statics.get(dim)
        if size is None or not hasattr(size, "__index__") or size < 0:
            raise ValueError(
                f"no input has the result's dimension {dim!r}. Give its size in a keyword-only "
                f"parameter named {dim}, as an integer of at least 0, or declare `infer`."
            )
        return int(size)


def spread(cores: Sequence[Core], leaf_counts: Sequence[int]) -> list[Core]:
    """One core for each array, from a signature with one for each argument or each array."""
    if len(cores) == len(leaf_counts):
        return [core for core, count in zip(cores, leaf_counts, strict=True) for _ in range(count)]
    if len(cores) == sum(leaf_counts):
        return list(cores)
    raise TypeError(
        f"the signature lists {len(cores)} inputs, but the call has {len(leaf_counts)} arguments "
        f"with {sum(leaf_counts)} arrays. List one for each argument, or one for each array."
    )
