"""`def_numeric_gradient`: the Jacobian by differences, a column for each real input number."""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._bridge.plan import Operand, Plan, Rule, Slot, Spec
from jaxops._bridge.run import differences
from jaxops._bridge.statics import Statics
from jaxops._bridge.trace import planning
from jaxops._bridge.trace.derivatives.base import Values
from jaxops._bridge.trace.derivatives.in_jax import InJax
from jaxops._bridge.trace.derivatives.real_vectors import as_real_vector
from jaxops._core.linear import Arrays


class Numeric(InJax):
    """The columns are the last batch axis of one call, so the op's executor runs them too."""

    push_rank = pull_rank = 5
    is_smooth = may_call_ops = False

    @functools.cached_property
    def _plan(self) -> Plan:
        forward, layout = self.site.forward, self.site.layout
        looped = (True,) * (len(forward.looped) + 1)
        column = Operand(differences.COLUMN, Spec((), np.dtype(np.int32), "the column"))
        return dataclasses.replace(
            forward,
            rule=Rule("numeric gradient", forward.rule.fn, (), frozenset()),
            convention=forward.convention._replace(vectorized=False),
            operands=(*forward.operands, column),
            results=planning.results(forward.returns, layout.smooth, looped),
            looped=looped,
            inner=planning.with_wanted(self.site.op, forward, ()),
            compute=differences.one_column,
            settings=(self.given,),
        )

    def prepare(self, values: Values, statics: Statics) -> Values:
        site, rank = self.site, len(self.site.forward.looped)
        count = sum(differences.real_count(site.layout.inputs[i]) for i in site.wanted)
        operands: dict[Slot, Any]
        operands = {slot: jnp.expand_dims(x, rank) for slot, x in site.essential(values).items()}
        operands[differences.COLUMN] = np.arange(count, dtype=np.int32).reshape(*[1] * rank, count)
        columns = site.call(self._plan, operands, statics)
        return {Slot("columns", i): x for i, x in enumerate(columns)}

    def push_one(self, values: Values, statics: Statics, tangents: Arrays) -> Arrays:
        vector, results = as_real_vector(tangents), []
        for i in range(len(self.site.layout.smooth)):
            columns = values[Slot("columns", i)]
            product = jnp.tensordot(
                vector.astype(columns.dtype), columns, 1, precision=lax.Precision.HIGHEST
            )
            results.append(product)
        return results
