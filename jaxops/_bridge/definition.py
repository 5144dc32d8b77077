"""Everything that the calls of one op share."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

from jaxops._bridge.options import Options
from jaxops._bridge.parameters import Interface, Rule
from jaxops._bridge.saved import Store
from jaxops._bridge.threads import Turns

T = TypeVar("T")


class Definition:
    def __init__(self, name: str, fn: Callable[..., Any], options: Options) -> None:
        self.name, self.options = name, options
        self.interface = Interface(fn, options.zero_copy)
        self.forward = self.interface.forward
        self.backward: Rule | None = None
        self.tangent: Rule | None = None
        self.remedy: str | None = None
        """What an adapter's users, who cannot add a rule, may do about a missing derivative."""
        self.turns = Turns(name, options.thread_safe, options.executor)
        self.store = Store(options.max_saved)
        self.handlers: dict[Hashable, tuple[str, Any]] = {}
        """Compiled native handlers. Programs hold their addresses, so none is ever evicted."""
        self._cell: Callable[[Hashable], list[Any]] = functools.lru_cache(256)(lambda key: [])
        for linear in options.linear:
            if linear not in self.interface.input_names:
                raise ValueError(
                    f"linear names {linear!r}, which is not an input. "
                    f"Choose from: {', '.join(self.interface.input_names)}."
                )

    def cached(self, key: Hashable, build: Callable[..., T], *args: Any) -> T:
        """`build(*args)`, remembered under `key` in a cache that dies with the op."""
        cell = self._cell(key)
        if not cell:
            cell.append(build(*args))
        return cell[0]


@contextlib.contextmanager
def naming(op: str) -> Iterator[None]:
    """Begin the message of a mistake found while declaring or tracing with the op's name."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if len(error.args) == 1 and isinstance(error.args[0], str):
            error.args = (f"custom op '{op}': {error.args[0]}",)
        raise
