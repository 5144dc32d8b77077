"""What the parameters of a user's forward function and rules mean."""

import difflib
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence, Set
from inspect import Parameter
from typing import Any

import jax
import numpy as np

from jaxops._bridge.plan import Rule
from jaxops._bridge.trace.planning import unknown_name

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
FROM_FORWARD = frozenset({"ctx", "output", "needs_grad", "input_shapes"})


def _signature(fn: Any) -> inspect.Signature:
    """From Python 3.14 on, an annotation may name what only a type checker imports."""
    if sys.version_info < (3, 14):
        return inspect.signature(fn)
    from annotationlib import Format

    return inspect.signature(fn, annotation_format=Format.FORWARDREF)


def parameters_of(fn: Callable[..., Any]) -> tuple[Parameter, ...]:
    if isinstance(fn, np.ufunc):
        names = ["x"] if fn.nin == 1 else [f"x{i + 1}" for i in range(fn.nin)]
        inputs = [Parameter(name, Parameter.POSITIONAL_ONLY) for name in names]
        return (*inputs, Parameter("out", Parameter.KEYWORD_ONLY, default=None))
    try:
        return tuple(_signature(fn).parameters.values())
    except ValueError:  # Written in C, with no signature to read.
        return parameters_of(lambda *args, **kwargs: None)


def _rule(kind: str, fn: Any, provided: Set[str], traced: bool = False) -> Rule:
    rule = Rule(kind, fn, parameters_of(fn), frozenset(provided))
    if rule.is_numba and (numba := sys.modules["numba"]).version_info.short < (0, 67):
        raise ImportError(
            f"jaxops needs Numba 0.67 or later: {numba.__version__} passes keyword-only arguments "
            "in the wrong order, which gives wrong gradients. Upgrade with: pip install -U numba"
        )
    if rule.is_numba and ("ctx" in provided or traced):
        raise TypeError(
            "a Numba function can neither take `ctx` nor be traced. Return what backward "
            "needs as further results, and read it from `output`."
        )
    return rule


class Interface:
    """How callers call an op: its inputs and its static parameters."""

    def __init__(
        self, fn: Callable[..., Any], zero_copy: bool, static_names: Sequence[str]
    ) -> None:
        parameters = parameters_of(fn)
        names = {p.name for p in parameters if p.kind not in _VARIADIC}
        _check_out(names, zero_copy)
        if "needs_grad" in names and "ctx" not in names:
            raise TypeError(
                "forward names `needs_grad`, which may decide only what it saves on `ctx`, never "
                "its results. Remove it, or add `ctx`."
            )
        provided = frozenset(names & {"ctx", "needs_grad", *(["out"] if zero_copy else [])})
        self.forward = _rule("forward", fn, provided)
        own = [p for p in parameters if p.name not in provided]
        self.signature = inspect.Signature(own)
        self.takes_any_static = any(p.kind is Parameter.VAR_KEYWORD for p in own)
        positional = [p for p in own if p.kind in _POSITIONAL]
        if unknown := [n for n in static_names if n not in names and not self.takes_any_static]:
            raise ValueError(
                f"static_argnames names {unknown[0]!r}, which is not a parameter. "
                f"Choose from: {', '.join(p.name for p in own if p.kind not in _VARIADIC)}."
            )
        named = {*static_names, *(["self"] if self.forward.is_method else [])}
        self._static_positional = [p.name for p in positional if p.name in named]
        self.inputs = [p for p in positional if p.name not in named]
        self.rest = next((p.name for p in own if p.kind is Parameter.VAR_POSITIONAL), None)
        self.statics = {
            p.name: p.default
            for p in own
            if p.kind is Parameter.KEYWORD_ONLY or p.name in self._static_positional
        }
        self.input_names = [p.name for p in self.inputs] + ([self.rest] if self.rest else [])
        self._defaults = {k: v for k, v in self.statics.items() if v is not Parameter.empty}
        self._needs_statics = len(self._defaults) < len(self.statics)
        self._zero_copy = zero_copy

    def split(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> tuple[tuple[Any, ...], tuple[int, ...], dict[str, Any]]:
        """A call's inputs, the positions of those that it omits, and its static parameters."""
        statics = {**self._defaults, **kwargs} if kwargs else self._defaults
        is_complete = statics.keys() == self.statics.keys() if kwargs else not self._needs_statics
        if is_complete and len(args) == len(self.inputs) and not self._static_positional:
            return args, (), statics
        try:
            bound = self.signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            hint = " `out` is passed only with zero_copy=True." if "'out'" in str(error) else ""
            raise TypeError(f"{error}. The op is called as {self.signature}.{hint}") from None
        # Any other default stays with the function, exactly as it was written.
        defaults = {p.name: p.default for p in self.inputs if isinstance(p.default, jax.Array)}
        inputs = [bound.get(p.name, defaults.get(p.name)) for p in self.inputs]
        positional = {p.name for p in self.inputs}
        statics = {name: value for name, value in statics.items() if name not in positional}
        statics |= {name: bound[name] for name in self._static_positional if name in bound}
        omitted = [
            i for i, p in enumerate(self.inputs) if p.name not in bound and inputs[i] is None
        ]
        return (*inputs, *bound.get(self.rest or "", ())), tuple(omitted), statics

    def label(self, position: int) -> str:
        """The name of the argument at a position."""
        named = len(self.inputs)
        return (
            self.inputs[position].name if position < named else f"{self.rest}[{position - named}]"
        )

    def positions(self, name: str, count: int) -> range:
        """Which of a call's `count` arguments the input parameter `name` receives."""
        start = self.input_names.index(name)
        return range(start, count if name == self.rest else start + 1)

    def rule(
        self,
        kind: str,
        fn: Callable[..., Any],
        first: str | None,
        *,
        traced: bool = False,
        offers: Set[str] = FROM_FORWARD,
    ) -> Rule:
        """Read a derivative rule, refusing names that mean nothing.

        `first` describes its first parameter, unless all are picked by name. `offers` has the names
        that it may ask for beside the op's own.
        """
        if not callable(fn):
            raise TypeError(f"the {kind} rule must be a function, not {type(fn).__name__}.")
        parameters = parameters_of(fn)
        if self.forward.is_method and parameters and parameters[0].name == "self":
            parameters = parameters[1:]
        if first is not None:
            if (
                not parameters
                or parameters[0].kind not in _POSITIONAL
                or parameters[0].name == "ctx"
            ):
                raise TypeError(f"the {kind} rule's first parameter must be {first}.")
            parameters = parameters[1:]
        names = {p.name for p in parameters if p.kind not in _VARIADIC}
        writes = self._zero_copy and not traced
        _check_out(names, writes)
        own = {*self.input_names, *self.statics}
        offered = {*offers, *(["out"] if writes else [])} - own
        if "ctx" in names and traced:
            raise TypeError(f"a traced {kind} rule has no `ctx`. Recompute, or use the result.")
        for parameter in parameters:
            if parameter.name in names - own - offered:
                self._check_unknown(kind, parameter, sorted(own | offered))
        if "ctx" in names and "ctx" not in self.forward.provided:
            raise TypeError(
                f"the {kind} rule names `ctx`, but forward does not. "
                "Give forward a keyword-only parameter `ctx`, and save things on it."
            )
        return _rule(kind, fn, names & offered, traced)

    def _check_unknown(self, kind: str, parameter: Parameter, known: list[str]) -> None:
        if self.takes_any_static:
            return  # Only a call shows which names there are.
        has_default = parameter.default is not Parameter.empty
        # A default would hide a misspelling, so it excuses only a name unlike all the others.
        close = difflib.get_close_matches(parameter.name, known, 1, 0.75 if has_default else 0.6)
        if close or not has_default:
            raise TypeError(unknown_name(kind, parameter.name, known, close))


def _check_out(names: set[str], zero_copy: bool) -> None:
    if zero_copy and "out" not in names:
        raise TypeError(
            "with zero_copy=True, forward and rules write their results into `out`. "
            "Add a keyword-only parameter `out`."
        )
