"""Pure-Python work of a known length. Worker processes import it, so it imports little."""

import time


def simulate(x: float, *, steps: int) -> float:
    x = float(x)
    for _ in range(steps):
        x = 0.5 * x + 1.0
    return x


def steps_for(seconds: float) -> int:
    start = time.perf_counter()
    simulate(0.0, steps=1_000_000)
    return int(seconds * 1_000_000 / (time.perf_counter() - start))
