"""Each operator beside JAX's own and PyTorch's."""

import functools
import importlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import nn

import jaxops
from benchmarks import ways
from benchmarks.race import FLOOR, OURS, Case, Contender, fastest
from benchmarks.ways import Function

Shape = tuple[int, ...]


class Operator(NamedTuple):
    ours: Function
    jax: Function
    torch: Function | None
    shapes: Callable[[Shape], Sequence[Shape]] = lambda shape: [shape]
    is_positive: bool = False


def _torch(name: str, **keywords: Any) -> Function:
    """A function of `torch.nn.functional`, or else of `torch`, found when first called."""

    @functools.cache
    def find() -> Function:
        torch = importlib.import_module("torch")
        return getattr(torch.nn.functional, name, None) or getattr(torch, name)

    return lambda *args: find()(*args, **keywords)


def _namesake(name: str, torch_name: str | None = None, **fields: Any) -> Operator:
    theirs = getattr(nn, name, None) or getattr(jnp, name)
    return Operator(getattr(jaxops, name), theirs, _torch(torch_name or name), **fields)


def _on_axis_one(vector: Any, x: Any) -> Any:
    return vector.reshape(-1, *[1] * (x.ndim - 2))


def _pad(mode: Any, widths: Sequence[tuple[int, int]]) -> Operator:
    """Padding of the last axes."""

    def padded(pad: Function) -> Function:
        return lambda x: pad(x, ((0, 0),) * (x.ndim - len(widths)) + tuple(widths), mode)

    flat = [width for pair in reversed(widths) for width in pair]
    names = {"constant": "constant", "edge": "replicate", "reflect": "reflect", "wrap": "circular"}
    theirs = _torch("pad", pad=flat, mode=names[mode]) if mode in names else None
    return Operator(padded(jaxops.pad), padded(jnp.pad), theirs)


def _with_channels(axis: int) -> Callable[[Shape], Sequence[Shape]]:
    return lambda shape: [shape, (shape[axis],)]


def _twice(shape: Shape) -> Sequence[Shape]:
    return [shape, shape]


_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")
_SAME_NAME = ("relu", "relu6", "abs", "exp", "tanh", "sigmoid", "softplus", "silu", "mish", "elu")
OPERATORS = {
    **{name: _namesake(name) for name in (*_SAME_NAME, "selu", "leaky_relu")},
    "sqrt": _namesake("sqrt", is_positive=True),
    "log_sigmoid": _namesake("log_sigmoid", "logsigmoid"),
    "hard_sigmoid": _namesake("hard_sigmoid", "hardsigmoid"),
    "hard_swish": _namesake("hard_swish", "hardswish"),
    "softsign": Operator(jaxops.softsign, nn.soft_sign, _torch("softsign")),
    "gelu": Operator(jaxops.gelu, nn.gelu, _torch("gelu", approximate="tanh")),
    "exact gelu": Operator(
        lambda x: jaxops.gelu(x, False), lambda x: nn.gelu(x, False), _torch("gelu")
    ),
    "prelu": Operator(
        jaxops.prelu,
        lambda x, alpha: nn.leaky_relu(x, _on_axis_one(alpha, x)),
        _torch("prelu"),
        _with_channels(1),
    ),
    "add, channels first": Operator(
        functools.partial(jaxops.add, axis=1),
        *[lambda x, bias: x + _on_axis_one(bias, x)] * 2,
        _with_channels(1),
    ),
    "add, channels last": Operator(jaxops.add, jnp.add, _torch("add"), _with_channels(-1)),
    "mul, channels first": Operator(
        functools.partial(jaxops.mul, axis=1),
        *[lambda x, weight: x * _on_axis_one(weight, x)] * 2,
        _with_channels(1),
    ),
    "mul, channels last": Operator(jaxops.mul, jnp.multiply, _torch("mul"), _with_channels(-1)),
    "add_constant": Operator(lambda x: jaxops.add_constant(x, 1.5), *[lambda x: x + 1.5] * 2),
    "mul_constant": Operator(lambda x: jaxops.mul_constant(x, 1.5), *[lambda x: x * 1.5] * 2),
    "abs_criterion": Operator(
        jaxops.abs_criterion, lambda x, y: jnp.abs(x - y).mean(), _torch("l1_loss"), _twice
    ),
    "mse_criterion": Operator(
        jaxops.mse_criterion, lambda x, y: jnp.square(x - y).mean(), _torch("mse_loss"), _twice
    ),
    "smooth_l1_criterion": Operator(
        jaxops.smooth_l1_criterion,
        lambda x, y: optax.huber_loss(x, y).mean(),
        _torch("smooth_l1_loss"),
        _twice,
    ),
    **{f"pad {mode}": _pad(mode, [(2, 1), (1, 3)]) for mode in _MODES},
}


def _contenders(op: Operator, way: str, shape: Shape, dtype: str) -> dict[str, Contender]:
    batch, shape = (shape[:1], shape[1:]) if way == "vmap" else ((), shape)
    args = [ways.normal((*batch, *each), dtype) for each in op.shapes(shape)]
    args = [jnp.abs(x) for x in args] if op.is_positive else args
    result = jax.eval_shape(jax.vmap(op.jax) if batch else op.jax, *args)
    cotangent = ways.normal(result.shape, dtype)
    contenders = {
        OURS: ways.called(way, op.ours, args, cotangent),
        "JAX": ways.called(way, op.jax, args, cotangent),
    }
    if op.torch and not batch and ways.can_race("torch"):
        contenders["PyTorch"] = ways.in_torch(way, op.torch, args, cotangent)
    if way in ("jit", "grad"):
        moved = [jnp.copy(args[0]) for _ in range(1 + (way == "grad"))]
        # XLA has two ways to compile a loop, and which is faster depends on the shape.
        copies = (lambda *xs: [-x for x in xs]), (lambda *xs: [2 * x for x in xs])
        contenders[FLOOR] = fastest([ways.compiled(copy, *moved) for copy in copies])
    return contenders


def _case(
    name: str, op: Operator, way: str, shape: Shape, dtype: str = "float32", family: str = ""
) -> Case:
    label = f"{name}, {way}, {dtype}{list(shape)}"
    return Case(label, functools.partial(_contenders, op, way, shape, dtype), family)


def operators() -> Iterator[Case]:
    """Every operator, called every way, at three sizes and in two dtypes."""
    sizes = {"tiny": (2, 3, 4, 5), "medium": (6, 19, 23, 29)}
    sizes["large"] = ways.filling_the_device((12, 37, 67, 71))
    for (name, op), way, size, dtype in itertools.product(
        OPERATORS.items(), ways.WAYS, sizes, ("float32", "bfloat16")
    ):
        yield _case(name, op, way, sizes[size], dtype, family=f"{way}, {size}, {dtype}")


def activations() -> Iterator[Case]:
    """The smooth activations' two passes, on millions of elements."""
    for name, shape in itertools.product(
        ("gelu", "exact gelu", "silu", "mish", "softplus", "elu"),
        ((1500, 1333), (24, 80, 41, 43), (5_000_011,)),
    ):
        yield _case(name, OPERATORS[name], "grad", ways.filling_the_device(shape), family=name)


def pad() -> Iterator[Case]:
    """Reflect and edge padding's two passes, on 2 to 20 MB."""
    channels_first = [
        ((16, 40, 1000), 3),
        ((8, 24, 20_000), 7),
        ((8, 48, 38, 38), 1),
        ((4, 20, 200, 240), 3),
        ((2, 20, 24, 24, 24), 1),
        ((2, 6, 60, 70, 80), 2),
    ]
    for mode, (shape, width) in itertools.product(("reflect", "edge"), channels_first):
        shape, rank = ways.filling_the_device(shape), len(shape) - 2
        first = _pad(mode, [(width, width)] * rank)
        yield _case(f"{mode} by {width}", first, "grad", shape, family=f"{rank}-D, channels first")

        last = _pad(mode, [*[(width, width)] * rank, (0, 0)])._replace(
            torch=lambda x, first=first: first.torch(x.movedim(-1, 1)).movedim(1, -1)
        )
        moved = (shape[0], *shape[2:], shape[1])
        yield _case(f"{mode} by {width}", last, "grad", moved, family=f"{rank}-D, channels last")
