"""Convolution and pooling, alone and in training steps, beside JAX's own and PyTorch."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxops
from benchmarks import ways
from benchmarks.race import OURS, Case, Contender


class InJax:
    """The layers that the models are written in. Kernels are `(*window, in, out)`."""

    def __init__(self, channels_first: bool = False) -> None:
        self._first = channels_first
        self.channels = 1 if channels_first else -1

    def _numbers(self, rank: int) -> tuple[str, str, str]:
        space = "DHW"[-rank:]
        data = f"NC{space}" if self._first else f"N{space}C"
        return data, f"{space}IO", data

    def conv(self, x: Any, w: Any, stride: int = 1) -> Any:
        rank, groups = x.ndim - 2, x.shape[self.channels] // w.shape[-2]
        padding = [(width // 2, width // 2) for width in w.shape[:rank]]
        numbers = self._numbers(rank)
        return lax.conv_general_dilated(x, w, [stride] * rank, padding, None, None, numbers, groups)

    def up(self, x: Any, w: Any) -> Any:
        return lax.conv_transpose(x, w, (2, 2), "SAME", dimension_numbers=self._numbers(2))

    def _pool(self, x: Any, start: float, operation: Any, width: int, stride: int) -> Any:
        sizes = [(1, 1, n, n) if self._first else (1, n, n, 1) for n in (width, stride)]
        return lax.reduce_window(x, start, operation, *sizes, "VALID")

    def max_pool(self, x: Any, width: int, stride: int) -> Any:
        return self._pool(x, -np.inf, lax.max, width, stride)

    def avg_pool(self, x: Any, width: int, stride: int) -> Any:
        return self._pool(x, 0.0, lax.add, width, stride) / width**2

    def _normalise(self, x: Any, axes: Any) -> Any:
        mean = x.mean(axes, keepdims=True)
        return (x - mean) * lax.rsqrt((x * x).mean(axes, keepdims=True) - mean * mean + 1e-5)

    def batch_norm(self, x: Any) -> Any:
        return self._normalise(x, (0, 2, 3) if self._first else (0, 1, 2))

    def layer_norm(self, x: Any) -> Any:
        return self._normalise(x, self.channels)

    def join(self, a: Any, b: Any) -> Any:
        return jnp.concatenate([a, b], self.channels)

    def repeat(self, block: Any, x: Any, stacks: Sequence[Any]) -> Any:
        return lax.scan(lambda x, ws: (block(x, *ws), None), x, stacks)[0]

    relu, relu6, gelu = map(staticmethod, (jax.nn.relu, jax.nn.relu6, jax.nn.gelu))


class InTorch:
    """The same layers. Kernels are `(out, in, *window)`, and all tensors are channels last."""

    def __init__(self) -> None:
        import torch

        self._torch, f = torch, torch.nn.functional
        self._f, self.relu, self.relu6 = f, f.relu, f.relu6
        self.gelu = functools.partial(f.gelu, approximate="tanh")
        self.max_pool, self.avg_pool = f.max_pool2d, f.avg_pool2d

    def conv(self, x: Any, w: Any, stride: int = 1) -> Any:
        convolve, padding = getattr(self._f, f"conv{x.ndim - 2}d"), [n // 2 for n in w.shape[2:]]
        return convolve(x, w, None, stride, padding, 1, x.shape[1] // w.shape[1])

    def up(self, x: Any, w: Any) -> Any:
        return self._f.conv_transpose2d(x, w.transpose(0, 1), None, 2, w.shape[-1] // 2 - 1)

    def batch_norm(self, x: Any) -> Any:
        return self._f.batch_norm(x, None, None, training=True)

    def layer_norm(self, x: Any) -> Any:
        return self._f.layer_norm(x.movedim(1, -1), x.shape[1:2]).movedim(-1, 1)

    def join(self, a: Any, b: Any) -> Any:
        return self._torch.cat([a, b], 1)

    def repeat(self, block: Any, x: Any, stacks: Sequence[Any]) -> Any:
        for ws in zip(*stacks, strict=True):
            x = block(x, *ws)
        return x

    def tensor(self, shape: Sequence[int], dtype: str, axes: Sequence[int] = (-1,)) -> Any:
        """Channels last in memory. `axes` of `shape` move to follow the batch, or to the front."""
        values = self._torch.randn(*shape, dtype=getattr(self._torch, dtype))
        if len(axes) == 1:
            return values.movedim(-1, 1)
        return values.movedim(-1, axes[0]).contiguous().movedim(-1, axes[0] + 1) / 8


class Work(NamedTuple):
    fn: Callable[..., Any]
    """Of the layers, the input and the kernels."""
    x: tuple[int, ...]
    kernels: Sequence[tuple[int, ...]] = ()


def _conv(x: tuple[int, ...], w: tuple[int, ...], stride: int = 1) -> Work:
    return Work(lambda nn, x, w: nn.conv(x, w, stride), x, [w])


def _mobilenet(nn: Any, x: Any, *ws: Any) -> Any:
    for expand, depthwise, project in zip(ws[::3], ws[1::3], ws[2::3], strict=True):
        y = nn.relu6(nn.batch_norm(nn.conv(x, expand)))
        y = nn.relu6(nn.batch_norm(nn.conv(y, depthwise)))
        x = x + nn.batch_norm(nn.conv(y, project))
    return x


def _cnn(nn: Any, x: Any, *ws: Any) -> Any:
    for w in ws:
        x = nn.max_pool(nn.relu(nn.conv(x, w)), 2, 2)
    return x


def _resnet(nn: Any, x: Any, *stacks: Any) -> Any:
    def block(x: Any, first: Any, second: Any) -> Any:
        y = nn.relu(nn.batch_norm(nn.conv(x, first)))
        return nn.relu(x + nn.batch_norm(nn.conv(y, second)))

    return nn.repeat(block, x, stacks)


def _resnext(nn: Any, x: Any, narrow: Any, grouped: Any, widen: Any) -> Any:
    y = nn.relu(nn.batch_norm(nn.conv(x, narrow)))
    y = nn.relu(nn.batch_norm(nn.conv(y, grouped)))
    return nn.relu(x + nn.batch_norm(nn.conv(y, widen)))


def _convnext(nn: Any, x: Any, depthwise: Any, expand: Any, project: Any) -> Any:
    return x + nn.conv(nn.gelu(nn.conv(nn.layer_norm(nn.conv(x, depthwise)), expand)), project)


def _unet(nn: Any, x: Any, down: Any, middle: Any, up: Any, merge: Any) -> Any:
    skip = nn.relu(nn.conv(x, down))
    low = nn.relu(nn.conv(nn.max_pool(skip, 2, 2), middle))
    return nn.relu(nn.conv(nn.join(skip, nn.up(low, up)), merge))


SLOW_IN_JAX = {
    "depthwise 3x3": _conv((16, 28, 28, 96), (3, 3, 1, 96)),
    "depthwise 7x7": _conv((8, 14, 14, 192), (7, 7, 1, 192)),
    "depthwise 3x3, stride 2": _conv((16, 28, 28, 144), (3, 3, 1, 144), 2),
    "depthwise 1-D, 15 taps": _conv((8, 500, 144), (15, 1, 144)),
    "8 groups": _conv((8, 32, 32, 64), (3, 3, 8, 64)),
    "32 groups": _conv((8, 16, 16, 128), (3, 3, 4, 128)),
    "transposed 4x4": Work(lambda nn, x, w: nn.up(x, w), (16, 16, 16, 64), [(4, 4, 64, 32)]),
    "3-D": _conv((2, 24, 24, 24, 16), (3, 3, 3, 16, 16)),
    "max pool 2x2": Work(lambda nn, x: nn.max_pool(x, 2, 2), (32, 32, 32, 64)),
    "max pool 3x3, stride 2": Work(lambda nn, x: nn.max_pool(x, 3, 2), (16, 56, 56, 64)),
}
OTHER_LAYERS = {
    "dense 3x3": _conv((16, 32, 32, 32), (3, 3, 32, 64)),
    "dense 3x3, deep": _conv((16, 8, 8, 256), (3, 3, 256, 256)),
    "dense 3x3, stride 2": _conv((16, 32, 32, 32), (3, 3, 32, 64), 2),
    "dense 7x7 stem": _conv((8, 96, 96, 3), (7, 7, 3, 32), 2),
    "dense 1x1": _conv((16, 28, 28, 24), (1, 1, 24, 144)),
    "dense 1-D": _conv((8, 500, 64), (5, 64, 64)),
    "depthwise 17x17": _conv((2, 28, 28, 64), (17, 17, 1, 64)),
    "average pool 3x3, stride 2": Work(lambda nn, x: nn.avg_pool(x, 3, 2), (8, 56, 56, 64)),
    "average pool 2x2": Work(lambda nn, x: nn.avg_pool(x, 2, 2), (32, 32, 32, 64)),
}
MODELS = {
    "MobileNetV2 blocks": Work(
        _mobilenet, (16, 28, 28, 24), [(1, 1, 24, 144), (3, 3, 1, 144), (1, 1, 144, 24)] * 3
    ),
    "small CNN": Work(_cnn, (32, 32, 32, 3), [(3, 3, 3, 32), (3, 3, 32, 64), (3, 3, 64, 64)]),
    "scanned ResNet": Work(_resnet, (8, 24, 24, 32), [(3, 3, 3, 32, 32)] * 2),
}
OTHER_MODELS = {
    "ResNeXt block": Work(
        _resnext, (8, 14, 14, 256), [(1, 1, 256, 128), (3, 3, 4, 128), (1, 1, 128, 256)]
    ),
    "ConvNeXt block": Work(
        _convnext, (8, 28, 28, 96), [(7, 7, 1, 96), (1, 1, 96, 384), (1, 1, 384, 96)]
    ),
    "U-Net block": Work(
        _unet, (4, 48, 48, 16), [(3, 3, 16, 32), (3, 3, 32, 64), (2, 2, 64, 32), (3, 3, 64, 32)]
    ),
}


def _step(fn: Callable[..., Any]) -> Callable[..., Any]:
    """A step of gradient descent."""

    def step(target: Any, x: Any, *kernels: Any) -> Any:
        loss, gradients = jax.value_and_grad(lambda ws: jnp.mean((fn(x, *ws) - target) ** 2))(
            kernels
        )
        return loss, jax.tree.map(lambda w, g: w - 0.01 * g, kernels, gradients)

    return step


def _per_example(fn: Callable[..., Any]) -> Callable[..., Any]:
    def one(target: Any, x: Any, kernels: Any) -> Any:
        return jax.grad(lambda ws: jnp.mean((fn(x[None], *ws)[0] - target) ** 2))(kernels)

    return lambda target, x, *kernels: jax.vmap(one, (0, 0, None))(target, x, kernels)


WAYS = {
    "both passes": ways.with_gradients,
    "forward": lambda fn: lambda _, *args: fn(*args),
    "step": _step,
    "per-example gradients": _per_example,
}


def _in_torch(work: Work, way: str, dtype: str) -> Contender:
    import torch

    nn, rank = InTorch(), len(work.x) - 2
    x = nn.tensor(work.x, dtype)
    kernels = [nn.tensor(w, dtype, (len(w) - rank - 2, -1)) for w in work.kernels]
    if way == "forward":
        return Contender(lambda: work.fn(nn, x, *kernels))
    target = torch.randn_like(work.fn(nn, x, *kernels))
    sources = [t.requires_grad_() for t in (kernels if way == "step" else [x, *kernels])]
    if way != "step":
        return Contender(lambda: torch.autograd.grad(work.fn(nn, x, *kernels), sources, target))

    def step() -> Any:
        loss = torch.nn.functional.mse_loss(work.fn(nn, x, *kernels), target)
        pairs = zip(kernels, torch.autograd.grad(loss, kernels), strict=True)
        return [w.detach() - 0.01 * gradient for w, gradient in pairs]

    return Contender(step)


def _race(
    work: Work, way: str, dtype: str = "float32", first: bool = False
) -> dict[str, Contender]:
    fn = functools.partial(work.fn, InJax(first))
    shape = (work.x[0], work.x[-1], *work.x[1:-1]) if first else work.x
    kernels = [ways.normal(w, dtype) / math.sqrt(math.prod(w[-4:-1])) for w in work.kernels]
    args = [ways.normal(shape, dtype), *kernels]
    target = ways.normal(jax.eval_shape(fn, *args).shape, dtype)
    versions = {OURS: jaxops.accelerate(fn), "JAX": fn}
    contenders = {
        k: ways.compiled(WAYS[way](version), target, *args) for k, version in versions.items()
    }
    if ways.can_race("torch") and "example" not in way:
        contenders["PyTorch"] = _in_torch(work, way, dtype)
    return contenders


def _cases(family: str, works: dict[str, Work], way: str, **options: Any) -> Iterator[Case]:
    for name, work in works.items():
        work = work._replace(x=ways.filling_the_device(work.x))
        build = functools.partial(_race, work, way, **options)
        yield Case(f"{name}, {family}, {list(work.x)}", build, family)


def convolution() -> Iterator[Case]:
    """Single layers. PyTorch has channels-last tensors."""
    yield from _cases("slow in JAX", SLOW_IN_JAX, "both passes")
    yield from _cases("other layers", OTHER_LAYERS, "both passes")
    yield from _cases("forward", SLOW_IN_JAX | OTHER_LAYERS, "forward")


def models() -> Iterator[Case]:
    """Training steps through `accelerate`."""
    yield from _cases("step", MODELS, "step")
    yield from _cases("other steps", OTHER_MODELS, "step")
    yield from _cases("channels first", MODELS, "step", first=True)
    yield from _cases("bfloat16", MODELS, "step", dtype="bfloat16")
    yield from _cases("forward", MODELS, "forward")
    unscanned = {name: work for name, work in MODELS.items() if "scanned" not in name}
    yield from _cases("per example", unscanned, "per-example gradients")
