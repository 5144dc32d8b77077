"""Timing contenders in turns."""

import dataclasses
import gc
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

OURS = "jaxops"
FLOOR = "floor"
"""Not a peer: the same data moved with no arithmetic, as by a plain copy."""

_BLOCK_SECONDS = 0.006
_FEWEST_ROUNDS, _MOST_ROUNDS = 7, 60
_PRECISION = 0.02
_PATIENCE_SECONDS = 4.0


class Contender(NamedTuple):
    run: Callable[[], Any]
    """Does the work, and waits for it."""
    steps: float = 1
    """How many times one run does the case's work."""
    compile_seconds: float | None = None
    temporary_bytes: int | None = None


class Case(NamedTuple):
    name: str
    build: Callable[[], dict[str, Contender]]
    family: str = ""
    """Cases of one family are averaged together."""


@dataclasses.dataclass
class Result:
    group: str
    family: str
    name: str
    seconds: dict[str, float]
    ratios: dict[str, float]
    """Each other contender's time over ours: the median over the rounds."""
    compile_seconds: dict[str, float]
    temporary_bytes: dict[str, int]

    @property
    def peers(self) -> dict[str, float]:
        return {name: ratio for name, ratio in self.ratios.items() if name != FLOOR}

    @property
    def ratio(self) -> float:
        """Against the fastest peer."""
        return min(self.peers.values(), default=math.nan)


def race(group: str, case: Case) -> Result:
    contenders = case.build()
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for contender in contenders.values():
        contender.run()
    gc.collect()
    gc.freeze()  # Or each collection would walk all that earlier cases left in JAX's caches.
    start = time.perf_counter()
    for rounds in range(1, _MOST_ROUNDS + 1):
        for name in list(contenders)[:: 1 if rounds % 2 else -1]:
            times[name].append(_block(contenders[name]))
        ratios = {
            name: [theirs / ours for theirs, ours in zip(times[name], times[OURS], strict=True)]
            for name in times
            if name != OURS
        }
        is_late = time.perf_counter() - start > _PATIENCE_SECONDS
        if rounds >= _FEWEST_ROUNDS and (is_late or _is_settled(ratios)):
            break

    def known(field: str) -> dict[str, Any]:
        values = {name: getattr(contender, field) for name, contender in contenders.items()}
        return {name: value for name, value in values.items() if value is not None}

    return Result(
        group,
        case.family,
        case.name,
        {name: statistics.median(values) for name, values in times.items()},
        {name: statistics.median(values) for name, values in ratios.items()},
        known("compile_seconds"),
        known("temporary_bytes"),
    )


def fastest(contenders: Sequence[Contender]) -> Contender:
    rounds = [list(map(_block, contenders)) for _ in range(3)]
    times = list(map(statistics.median, zip(*rounds, strict=True)))
    return contenders[times.index(min(times))]


def _block(contender: Contender) -> float:
    """The median of a few runs. The first are dropped: the last contender's threads still spin."""
    _runs(contender.run, _BLOCK_SECONDS / 2)
    return statistics.median(_runs(contender.run, _BLOCK_SECONDS)) / contender.steps


def _runs(run: Callable[[], Any], seconds: float) -> list[float]:
    times: list[float] = []
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or not times:
        run()
        times.append(time.perf_counter() - start)
    return times


def _is_settled(ratios: dict[str, list[float]]) -> bool:
    """Whether each peer's ratio is known well enough. One far from 1 needs less precision."""
    for name, values in ratios.items():
        logs = list(map(math.log, values))
        middle = statistics.median(logs)
        error = 1.86 * statistics.median(abs(x - middle) for x in logs) / math.sqrt(len(logs))
        if name != FLOOR and error > _PRECISION * (1 + 4 * abs(middle)):
            return False
    return True
