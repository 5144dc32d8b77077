"""Whether a second run of user code gave what the first did, to a solver's tolerance."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxops._bridge.plan import Plan, Spec
from jaxops._core.dtypes import in_double

_SAMPLED = 1024
_RELATIVE = 3e-3
_ABSOLUTE = 1e-5
"""For a result that has converged to zero: a fraction of the call's other numbers."""


def sample(y: Any, batch_rank: int) -> Any:
    """Evenly spaced numbers of each element's result, to be saved in place of a large one."""
    size = math.prod(y.shape[batch_rank:])
    if size <= _SAMPLED:
        return y
    return y.reshape(*y.shape[:batch_rank], size)[..., :: _stride(size)]


def sample_spec(spec: Spec) -> Spec:
    size = math.prod(spec.shape)
    return spec if size <= _SAMPLED else spec._replace(shape=(-(-size // _stride(size)),))


def _stride(size: int) -> int:
    """It has no factor in common with the size, so that it reaches every row and column."""
    return next(n for n in itertools.count(size // _SAMPLED + 1) if math.gcd(n, size) == 1)


def within_tolerance(xp: Any, gaps: Any, sizes: Any, dtypes: Any, largest_input: Any) -> Any:
    """`gaps` and `sizes` are vectors of `xp`'s, with a root mean square for each result."""
    relative = _RELATIVE + 2 * max(float(jnp.finfo(dtype).eps) for dtype in dtypes)
    unit = xp.where(largest_input > 0, xp.minimum(largest_input, 1.0), 1.0)
    return xp.all(gaps <= relative * sizes + _ABSOLUTE * xp.maximum(unit, sizes.max()))


def agree(first: Sequence[np.ndarray], second: Sequence[np.ndarray], inputs: Sequence[Any]) -> bool:
    """Integer results are left out: an iteration count may differ between right answers."""
    pairs = [(a, b) for a, b in zip(first, second, strict=True) if _is_inexact(a) and a.size]
    if all(np.array_equal(a, b) for a, b in pairs):
        return True
    with np.errstate(all="ignore"):
        finite = [(_finite(a), _finite(b.astype(a.dtype))) for a, b in pairs]
        gaps, sizes = np.array([(_rms(a - b), _rms(a)) for a, b in finite]).T
        largest = max((abs(_finite(x)).max(initial=0) for x in inputs if _is_inexact(x)), default=0)
    return bool(within_tolerance(np, gaps, sizes, [a.dtype for a, _ in pairs], largest))


def _is_inexact(x: np.ndarray) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def _finite(x: np.ndarray) -> np.ndarray:
    return np.nan_to_num(in_double(x), posinf=0, neginf=0)


def _rms(x: np.ndarray) -> float:
    return np.sqrt(np.mean(abs(x) ** 2))


class UnrepeatableError(RuntimeError):
    """Forward gave two answers for the same arguments."""


def unrepeatable(plan: Plan) -> UnrepeatableError:
    return UnrepeatableError(
        f"{plan.where}: forward ran again for a derivative, and gave another result, so the "
        "derivative would not be that of the value. If it draws random numbers, take a key as an "
        "input and seed from it: `np.random.default_rng(key)`. If it reads something that has "
        "changed, pass that as an argument."
    )
