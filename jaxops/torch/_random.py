"""The global generators of PyTorch, NumPy and Python: seeding them, and refusing unseeded draws."""

import contextlib
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from jaxops._extension import seeding
from jaxops.torch import _ambient as ambient
from jaxops.torch._watch import Watch

_NUMPY_STREAM = 1  # From one seed alone, NumPy and Python would draw the same numbers.
_REPEATS = 3


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Draw from `seed`. Every generator ends as it began."""
    # Not exclusive, since the code may wait for threads of its own that draw.
    with ambient.lock, seeding.seeded([seed, _NUMPY_STREAM], exclusive=False):
        states = [(generator, generator.get_state()) for generator in _torch_generators()]
        python_state = random.getstate()
        try:
            random.seed(seed)
            for generator, _ in states:
                generator.manual_seed(seed)
            yield
        finally:
            random.setstate(python_state)
            for generator, state in states:
                generator.set_state(state)


def fingerprint() -> object:
    """A value that changes whenever any thread draws from one of the generators."""
    states = [generator.get_state().numpy().tobytes() for generator in _torch_generators()]
    return states, seeding.fingerprint(), random.getstate()


def _torch_generators() -> list[torch.Generator]:
    if torch.cuda.is_available():
        torch.cuda.init()  # Until then it has no generators, and a first call would go unseeded.
    return [torch.default_generator, *torch.cuda.default_generators]


def refusing_draws[T](body: Callable[[], T]) -> T:
    """`body()`, which must be safe to repeat, or an error if it needs a key."""
    with ambient.lock:
        before, state = fingerprint(), torch.get_rng_state()
        result = body()
        if fingerprint() == before:
            return result
        # Another thread may have drawn, or this one may never use its draw.
        with seeded(0), Watch() as watch:
            _, source = find_draw(body)
        if watch.has_drawn:
            torch.set_rng_state(state)
    if source := source or watch.used_draw:
        raise ValueError(needs_key(source))
    return result


def find_draw[T](body: Callable[[], T]) -> tuple[T, str | None]:
    """`body()`, which must be safe to repeat, and whether NumPy or Python drew for it."""
    numpy_state, python_state = seeding.fingerprint(), random.getstate()
    result = body()
    if seeding.fingerprint() != numpy_state and _moves_numpys_generator(body):
        return result, "np.random"
    if random.getstate() != python_state and _calls_pythons_generator(body):
        return result, "Python's random module"
    return result, None


def _moves_numpys_generator(body: Callable[[], Any]) -> bool:
    """From one seed the code's own draws always end in one place, and other threads' do not."""
    ends = set()
    for _ in range(_REPEATS):
        with seeded(0):
            start = seeding.fingerprint()
            body()
            ends.add(seeding.fingerprint())
        if start in ends or len(ends) > 1:
            return False
    return True


def _calls_pythons_generator(body: Callable[[], Any]) -> bool:
    """A profiler sees this thread alone. It cannot see NumPy's compiled methods."""
    generator, calls = random.random.__self__, []  # type: ignore[attr-defined]

    def profiler(frame: Any, event: str, function: Any) -> None:
        if event == "c_call" and getattr(function, "__self__", None) is generator:
            calls.append(function)

    previous = sys.getprofile()
    if previous is not None:  # One written in C could not be put back.
        return True
    sys.setprofile(profiler)
    try:
        body()
    finally:
        sys.setprofile(None)
    return bool(calls)


def needs_key(source: str) -> str:
    return (
        f"it draws random numbers from {source}, but the call has no key. "
        "Pass key=jax.random.key(...), and a new one for each draw."
    )
