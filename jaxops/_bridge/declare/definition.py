"""Everything that the calls of one op share."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import jax

from jaxops._bridge.declare.options import Options
from jaxops._bridge.declare.parameters import Interface
from jaxops._bridge.objects import PrivateState
from jaxops._bridge.plan import Rule
from jaxops._bridge.run.host import Host
from jaxops._bridge.trace.derivatives.linear import Linear

T = TypeVar("T")


class Definition(PrivateState):
    def __init__(self, name: str, fn: Callable[..., Any], options: Options) -> None:
        self.name, self.options = name, options
        self.interface = Interface(fn, options.zero_copy)
        self.derivatives: dict[Any, Any] = {}
        """For each way of differentiating that the op has, what the user gave it."""
        self.has_been_differentiated = False
        self.remedy: str | None = None
        """What an adapter's users, who cannot add a rule, may do about a missing derivative."""
        self.host = Host(options.thread_safe, options.executor, options.max_saved)
        self._cell: Callable[[Hashable], list[Any]] = functools.lru_cache(512)(lambda key: [])
        for linear in options.linear:
            if linear not in self.interface.input_names:
                raise ValueError(
                    f"linear names {linear!r}, which is not an input. "
                    f"Choose from: {', '.join(self.interface.input_names)}."
                )
        if options.linear:
            self.derivatives[Linear] = options.linear

    def __repr__(self) -> str:
        return self.name

    def set_derivative(self, way: Any, given: Any, replacing: Any = None) -> None:
        self.derivatives = {w: g for w, g in self.derivatives.items() if w is not replacing}
        self.derivatives[way] = given
        if self.has_been_differentiated:  # JAX remembers the derivatives of jitted functions.
            self.has_been_differentiated = False
            jax.clear_caches()

    @property
    def rules(self) -> list[Rule]:
        given = self.derivatives.values()
        return [self.interface.forward, *(rule for rule in given if isinstance(rule, Rule))]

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
