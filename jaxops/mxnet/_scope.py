"""What the code of an operator class can learn about the pass that is running it."""

import threading
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxops._extension import seeding
from jaxops.mxnet._surface import explain_removed_name

KEY_REMEDY = "Pass key=jax.random.key(...) to mx.nd.Custom."


class Scope(NamedTuple):
    is_train: bool
    is_seeded: bool


class _Current(threading.local):
    scope: Scope | None = None


current = _Current()


def run_pass[T](body: Callable[[], T], is_train: bool, key: np.ndarray | None, stream: int) -> T:
    """Run `body`, which must be safe to repeat, with random numbers from `key` or with none.

    Each `stream` of a key has numbers of its own.
    """
    outer = current.scope
    inherits_seed = outer is not None and outer.is_seeded
    current.scope = Scope(is_train, key is not None or inherits_seed)
    try:
        if key is not None:
            with seeding.seeded([*key.tolist(), stream]):
                return body()
        if inherits_seed:
            return body()
        result, drew = seeding.watch(body)
        if drew:
            raise RuntimeError(
                f"the operator used np.random, but the call has no key. {KEY_REMEDY}"
            )
        return result
    except AttributeError as error:
        explain_removed_name(error)
        raise
    finally:
        current.scope = outer
