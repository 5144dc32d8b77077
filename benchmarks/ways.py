"""The ways that users call a function, as contenders."""

import importlib.util
import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax

from benchmarks.race import Contender

Function = Callable[..., Any]

WAYS = ("eager", "eager grad", "jit", "grad", "vmap")
LOOP_STEPS = 200

_seeds = itertools.count()


def normal(shape: Sequence[int], dtype: Any = "float32") -> jax.Array:
    return jax.random.normal(jax.random.key(next(_seeds)), shape).astype(dtype)


def filling_the_device(shape: tuple[int, ...]) -> tuple[int, ...]:
    """An accelerator gets 31 times the rows, or only the launch of its kernels would be timed."""
    return shape if jax.default_backend() == "cpu" else (31 * shape[0], *shape[1:])


def can_race(package: str) -> bool:
    """Whether a peer that runs on the CPU alone is installed, and would be on JAX's device."""
    return jax.default_backend() == "cpu" and importlib.util.find_spec(package) is not None


def eager(fn: Function, *args: Any) -> Contender:
    return Contender(lambda: jax.block_until_ready(fn(*args)))


def compiled(fn: Function, *args: Any, steps: float = 1) -> Contender:
    jitted = jax.jit(lambda *args: fn(*args))
    start = time.perf_counter()
    executable = jitted.lower(*args).compile()
    seconds = time.perf_counter() - start
    memory = executable.memory_analysis().temp_size_in_bytes
    return Contender(lambda: jax.block_until_ready(jitted(*args)), steps, seconds, memory)


def with_gradients(fn: Function) -> Function:
    """Both passes. Without the value, or with a constant cotangent, XLA would drop work."""

    def both(cotangent: Any, *args: Any) -> Any:
        value, pullback = jax.vjp(fn, *args)
        return value, pullback(cotangent)

    return both


def called(way: str, fn: Function, args: Sequence[Any], cotangent: Any) -> Contender:
    """`fn`, called one way. `vmap` maps both passes over the leading axis of everything."""
    both = with_gradients(fn)
    match way:
        case "eager":
            return eager(fn, *args)
        case "eager grad":
            return eager(both, cotangent, *args)
        case "jit":
            return compiled(fn, *args)
        case "grad":
            return compiled(both, cotangent, *args)
        case "vmap":
            return compiled(jax.vmap(both), cotangent, *args)
        case "jvp":
            return compiled(lambda t, *args: jax.jvp(fn, args, t), tuple(args), *args)
        case "loop":
            return compiled(_looped(both), cotangent, *args, steps=LOOP_STEPS)
    raise ValueError(f"unknown way {way!r}")


def _looped(both: Function) -> Function:
    def loop(cotangent: Any, *args: Any) -> Any:
        def step(_: Any, carry: Any) -> Any:
            value, gradients = both(*carry)
            # Each step depends on the last, and the numbers stay where they are.
            return jax.tree.map(lambda old, new: old + 1e-9 * new, carry, (value, *gradients))

        return jax.lax.fori_loop(0, LOOP_STEPS, step, (cotangent, *args))

    return loop


def in_torch(way: str, fn: Function, args: Sequence[Any], cotangent: Any) -> Contender:
    """A PyTorch function on the same numbers, with autograd where the way has a gradient."""
    import torch

    seed, *tensors = (torch.from_dlpack(x).clone() for x in (cotangent, *args))
    if way in ("eager", "jit"):
        return Contender(lambda: fn(*tensors))
    tensors = [tensor.requires_grad_() for tensor in tensors]
    return Contender(lambda: torch.autograd.grad(fn(*tensors), tensors, seed))
