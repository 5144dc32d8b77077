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
    for way in ("eager", "eager grad", "jit", "grad", "loop"):
        build = functools.partial(_contenders, functools.partial(dense, 8), (4, 8), way)
        yield Case(f"tiny, {way}, float32[4, 8]", build, "tiny")
