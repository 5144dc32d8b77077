"""`from_torch_module` beside PyTorch itself, as the floor, and wrap-torch2jax."""

import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import ways
from benchmarks.race import FLOOR, OURS, Case, Contender


def _contenders(make: Callable[[], Any], shape: tuple[int, ...], way: str) -> dict[str, Contender]:
    import torch

    from jaxops.torch import from_torch_module

    module, x = make().eval(), ways.normal(shape)
    apply, params, _ = from_torch_module(module)
    cotangent = ways.normal(jax.eval_shape(apply, params, x).shape)
    contenders = {OURS: ways.called(way, apply, (params, x), cotangent)}

    tensor, seed = (torch.tensor(jax.device_get(array)) for array in (x, cotangent))
    sources = [*module.parameters(), tensor.requires_grad_()]
    if way in ("eager", "jit"):
        contenders[FLOOR] = Contender(torch.no_grad()(lambda: module(tensor)))
    else:
        contenders[FLOOR] = Contender(lambda: torch.autograd.grad(module(tensor), sources, seed))

    if ways.can_race("wrap_torch2jax"):
        from wrap_torch2jax import torch2jax

        def call(weights: Any, x: Any) -> Any:
            return torch.func.functional_call(module, weights, (x,))

        weights = {name: p.detach() for name, p in module.named_parameters()}
        wrapped = torch2jax(call, weights, tensor.detach(), depth=1)
        copies = jax.tree.map(jnp.copy, (params, x))
        contenders["wrap-torch2jax"] = ways.called(way, wrapped, copies, cotangent)
    return contenders


def _mapped(make: Callable[[], Any], shape: tuple[int, ...], way: str) -> dict[str, Contender]:
    """`vmap` over examples, beside PyTorch on the whole batch, or its own per-example gradients."""
    import torch

    from jaxops.torch import from_torch_module

    module, x = make().eval(), ways.normal(shape)
    apply, params, _ = from_torch_module(module)
    mapped = jax.vmap(apply, (None, 0))
    cotangent = ways.normal(jax.eval_shape(mapped, params, x).shape)
    tensor, seed = (torch.tensor(jax.device_get(array)) for array in (x, cotangent))
    weights = {name: p.detach() for name, p in module.named_parameters()}

    def score(weights: Any, x: Any, seed: Any) -> Any:
        return (torch.func.functional_call(module, weights, (x,)) * seed).sum()

    if way == "per-example":
        each = jax.grad(lambda params, x, seed: jnp.vdot(apply(params, x), seed))
        ours = ways.compiled(jax.vmap(each, (None, 0, 0)), params, x, cotangent)
        theirs = torch.func.vmap(torch.func.grad(score), (None, 0, 0))
        return {OURS: ours, FLOOR: Contender(lambda: theirs(weights, tensor, seed))}
    sources = [*module.parameters(), tensor.requires_grad_()]
    if way == "jit":
        floor = Contender(torch.no_grad()(lambda: module(tensor)))
    else:
        floor = Contender(lambda: torch.autograd.grad(module(tensor), sources, seed))
    return {OURS: ways.called(way, mapped, (params, x), cotangent), FLOOR: floor}


def pytorch() -> Iterator[Case]:
    """Modules that take PyTorch about 10 ms forward and backward, and a tiny one."""
    if importlib.util.find_spec("torch") is None:
        return
    from torch import nn

    def dense(width: int) -> Any:
        return nn.Sequential(*[m for _ in range(3) for m in (nn.Linear(width, width), nn.Tanh())])

    def convolutions() -> Any:
        return nn.Sequential(*[m for _ in range(3) for m in (nn.Conv2d(24, 24, 3), nn.ReLU())])

    def attention() -> Any:
        return nn.TransformerEncoderLayer(128, 4, 384, dropout=0, batch_first=True)

    for name, make, shape in (
        ("dense, long batch", functools.partial(dense, 256), (1550, 256)),
        ("dense, many weights", functools.partial(dense, 768), (180, 768)),
        ("convolutions", convolutions, (14, 24, 40, 40)),
        ("attention", attention, (12, 100, 128)),
    ):
        build = functools.partial(_contenders, make, shape, "grad")
        yield Case(f"{name}, grad, float32{list(shape)}", build, "10 ms")
    for name, make, shape, fewer in (
        ("dense", functools.partial(dense, 256), (1550, 256), 32),
        ("convolutions", convolutions, (14, 24, 40, 40), 14),
        ("attention", attention, (12, 100, 128), 12),
    ):
        for way, label, sizes in (
            ("jit", "vmap", shape),
            ("grad", "grad of vmap", shape),
            ("per-example", "per-example gradients", (fewer, *shape[1:])),
        ):
            build = functools.partial(_mapped, make, sizes, way)
            yield Case(f"{name}, {label}, float32{list(sizes)}", build, label)
    for way in ("eager", "eager grad", "jit", "grad", "loop"):
        build = functools.partial(_contenders, functools.partial(dense, 8), (4, 8), way)
        yield Case(f"tiny, {way}, float32[4, 8]", build, "tiny")
