"""`nan_on`: an element whose user code raises one of those exceptions gets NaN."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxops._bridge.log import logger
from jaxops._bridge.plan import FAILED, Plan
from jaxops._bridge.statics import Statics


class ElementError(Exception):
    """User code raised one of `nan_on`. The bridge's own errors may be of those classes too."""


def marking(plan: Plan, fn: Callable[..., Any]) -> Callable[..., Any]:
    """The user's `fn`, with each of `nan_on` raised as an `ElementError`."""
    if not (expected := plan.convention.nan_on):
        return fn

    def marked(*args: Any, **keywords: Any) -> Any:
        try:
            return fn(*args, **keywords)
        except expected as error:
            raise ElementError(repr(error)) from error

    return marked


def tolerating(plan: Plan, step: Callable[..., Any]) -> Callable[..., Any]:
    """`step`, with NaN for an element that fails. A derivative of all-zero seeds is zero."""
    if not plan.convention.nan_on:
        return step
    count, flag = len(plan.operands), plan.result_index(FAILED)
    seeds = [i for i, x in enumerate(plan.operands) if x.is_vector]

    def tolerant(statics: Statics, state: Any, *arrays: Any) -> Any:
        try:
            state, has_failed = step(statics, state, *arrays), False
        except ElementError as error:
            logger.debug("%s: %s pass gives NaN for %s", plan.name, plan.rule.kind, str(error))
            state, has_failed = None, True
            is_zero = seeds and not any(arrays[i].__array__().any() for i in seeds)
            for result, y in zip(plan.results, arrays[count:], strict=True):
                if result.spec.differentiable and not is_zero:
                    y.__array__()[...] = np.nan
                elif not any(result.summed):
                    y.__array__()[...] = 0
        if flag is not None:
            arrays[count + flag].__array__()[...] = has_failed
        return state

    return tolerant
