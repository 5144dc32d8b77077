"""Everything that the calls of one op share."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax

from jaxops._bridge.declare import captured
from jaxops._bridge.declare.layout import find_layout
from jaxops._bridge.declare.options import Options
from jaxops._bridge.declare.parameters import Interface
from jaxops._bridge.objects import PrivateState
from jaxops._bridge.plan import Layout, Plan, Rule
from jaxops._bridge.run.host import Host
from jaxops._bridge.statics import Statics
from jaxops._bridge.trace import planning
from jaxops._bridge.trace.derivatives.jacobian import as_jacobian_of, jacobian_layout
from jaxops._bridge.trace.derivatives.linear import Linear

_QUICK_SEARCH = 200


class Definition(PrivateState):
    def __init__(self, name: str, fn: Callable[..., Any], options: Options) -> None:
        self.name, self.options = name, options
        self.interface = Interface(fn, options.zero_copy, options.static_argnames)
        self.derivatives: dict[Any, Any] = {}
        """For each way of differentiating that the op has, what the user gave it."""
        self.remedy: str | None = None
        """What to do about a missing derivative, where that is not to add the usual rules."""
        self._start()
        for linear in options.linear:
            if linear not in self.interface.input_names:
                raise ValueError(
                    f"linear names {linear!r}, which is not an input. "
                    f"Choose from: {', '.join(self.interface.input_names)}."
                )
        if options.linear:
            self.derivatives[Linear] = options.linear

    def _start(self) -> None:
        """Make the parts that belong to one process."""
        options = self.options
        self._host = Host(options.thread_safe, options.executor, options.max_saved)
        self.has_been_differentiated = False
        self.is_slow_to_search = False
        """If so, only a staged call is searched for tracers. Any other runs, and so meets them."""
        self._cell: Callable[[Hashable], list[Any]] = functools.lru_cache(512)(lambda key: [])

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> Any:
        state = {k: v for k, v in vars(self).items() if k not in ("_host", "_cell")}
        state["options"] = dataclasses.replace(self.options, executor=None)
        return object.__new__, (type(self),), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start()

    @property
    def host(self) -> Host:
        return self._host

    @property
    def rules(self) -> list[Rule]:
        given = (getattr(x, "rule", x) for x in self.derivatives.values())
        return [self.interface.forward, *(rule for rule in given if isinstance(rule, Rule))]

    def refuse_tracers(self, statics: dict[Any, Any]) -> None:
        self.is_slow_to_search = captured.refuse_tracers(self.rules, statics) > _QUICK_SEARCH

    def stage(self, statics: Statics) -> None:
        """Get ready for a call that JAX has put in a program, to be run later."""
        if self.is_slow_to_search:
            with naming(self.name):
                self.refuse_tracers(statics.values)
        statics.freeze()

    def find_layout(self, *arguments: Any) -> Layout:
        return find_layout(self.interface, self.options, *arguments)

    def plan_forward(
        self, layout: Layout, looped: tuple[bool, ...], wanted: tuple[int, ...] = ()
    ) -> Plan:
        return planning.plan_forward(self, layout, looped, wanted)

    def set_derivative(self, way: Any, given: Any, replacing: Any = None) -> None:
        self.derivatives = {w: g for w, g in self.derivatives.items() if w is not replacing}
        self.derivatives[way] = given
        self.forget_derivatives()

    def forget_derivatives(self) -> None:
        if self.has_been_differentiated:
            self.has_been_differentiated = False
            self._cell.cache_clear()  # type: ignore[attr-defined]
            jax.clear_caches()  # JAX remembers the derivatives of jitted functions.

    def cached[T](self, key: Hashable, build: Callable[..., T], *args: Any) -> T:
        """`build(*args)`, remembered under `key` in a cache that dies with the op."""
        cell = self._cell(key)
        if not cell:
            cell.append(build(*args))
        return cell[0]


class JacobianDefinition(Definition):
    """The Jacobian of `parent`, by its `rule`, as an op of the same inputs."""

    def __init__(self, name: str, parent: Definition, rule: Rule) -> None:
        self._parent, self._rule = parent, rule
        options = dataclasses.replace(parent.options, linear=())
        super().__init__(name, parent.interface.forward.fn, options)
        self.remedy = (
            f"It is the Jacobian of '{parent.name}', so it needs one for the next order. Add one "
            f"with `@{name}.def_jacobian`, or call `{name}.def_numeric_gradient()`."
        )

    @property
    def host(self) -> Host:
        return self._parent.host  # It runs the parent's code, so it needs the parent's lock.

    def find_layout(self, *arguments: Any) -> Layout:
        layout = self._parent.find_layout(*arguments)
        wanted = tuple(i for i, spec in enumerate(layout.inputs) if spec.differentiable)
        return jacobian_layout(layout, wanted)

    def plan_forward(
        self, layout: Layout, looped: tuple[bool, ...], wanted: tuple[int, ...] = ()
    ) -> Plan:
        plan = super().plan_forward(layout, looped, wanted)
        return as_jacobian_of(self._parent, self._rule, plan)

    def forget_derivatives(self) -> None:
        super().forget_derivatives()
        self._parent.forget_derivatives()


@contextlib.contextmanager
def naming(op: str) -> Iterator[None]:
    """Begin the message of a mistake found while declaring or tracing with the op's name."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if len(error.args) == 1 and isinstance(error.args[0], str):
            error.args = (f"custom op '{op}': {error.args[0]}",)
        raise
