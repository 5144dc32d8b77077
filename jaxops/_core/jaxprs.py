"""Replacing equations in a jaxpr, and in the programs nested in it."""

from collections.abc import Callable
from typing import Any

from jax.extend import core

from jaxops._core.jax_internals import with_rewritten_rule


def with_equations(jaxpr: Any, replace: Callable[[Any], Any]) -> Any:
    """An open or closed jaxpr with `replace` of each equation, or itself if none has changed."""
    inner = jaxpr if isinstance(jaxpr, core.Jaxpr) else jaxpr.jaxpr
    equations = list(map(replace, inner.eqns))
    if all(new is old for new, old in zip(equations, inner.eqns, strict=True)):
        return jaxpr
    changed = inner.replace(eqns=equations)
    return changed if inner is jaxpr else jaxpr.replace(jaxpr=changed)


def with_inner_programs(
    equation: Any, rewrite: Callable[[Any], Any], run: Callable[[Callable[[], Any]], Any]
) -> Any:
    """`equation`, with `rewrite` of each jaxpr among its parameters.

    A custom derivative's rules are traced only on demand. They are rewritten then, or if they
    never become a jaxpr, called through `run`.
    """

    def visit(name: str, value: Any) -> Any:
        if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
            return rewrite(value)
        if type(value) is tuple:
            items = tuple(visit(name, item) for item in value)
            return value if all(a is b for a, b in zip(items, value, strict=True)) else items
        return with_rewritten_rule(name, value, rewrite, run)

    params = {name: visit(name, value) for name, value in equation.params.items()}
    is_same = all(params[name] is value for name, value in equation.params.items())
    return equation if is_same else equation.replace(params=params)
