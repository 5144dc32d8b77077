"""Operators where they are used: in a network's gradient."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jaxops
from benchmarks import ways
from benchmarks.operators import OPERATORS
from benchmarks.race import FLOOR, OURS, Case, Contender
from benchmarks.ways import Function

LAYERS = 10


def perceptron(
    activation: Function, rows: int, width: int, layers: int, scanned: bool, steps: float = 1
) -> Contender:
    def loss(weights: Any, x: jax.Array) -> jax.Array:
        if scanned:
            x, _ = jax.lax.scan(lambda x, w: (activation(x @ w), None), x, weights)
        else:
            x = functools.reduce(lambda x, w: activation(x @ w), weights, x)
        return jnp.mean(x * x)

    weights = ways.normal((layers, width, width)) * (2 / width) ** 0.5
    weights = weights if scanned else list(weights)
    return ways.compiled(jax.value_and_grad(loss), weights, ways.normal((rows, width)), steps=steps)


def _perceptrons(name: str, rows: int, width: int, scanned: bool) -> dict[str, Contender]:
    activations = {OURS: OPERATORS[name].ours, "JAX": OPERATORS[name].jax, FLOOR: lambda x: x}
    return {who: perceptron(fn, rows, width, LAYERS, scanned) for who, fn in activations.items()}


def _convolutions(mode: str, shape: tuple[int, ...], layout: str) -> dict[str, Contender]:
    axis = layout.index("C")
    widths = [(1, 1) if letter in "HW" else (0, 0) for letter in layout]

    def contender(pad: Function, add: Function, relu: Function, criterion: Function) -> Contender:
        def loss(layers: Any, x: jax.Array, target: jax.Array) -> jax.Array:
            for kernel, bias in layers:
                x = jax.lax.conv_general_dilated(
                    pad(x, widths, mode),
                    kernel,
                    (1, 1),
                    "VALID",
                    None,
                    None,
                    (layout, "HWIO", layout),
                )
                x = relu(add(x, bias))
            return criterion(x, target)

        return ways.compiled(jax.value_and_grad(loss), layers, x, target)

    channels = shape[axis]
    layers = [(ways.normal((3, 3, channels, channels)) / 8, ways.normal((channels,)))] * 4
    x, target = ways.normal(shape), ways.normal(shape)
    add = OPERATORS["add, channels first" if axis == 1 else "add, channels last"]
    return {
        OURS: contender(jaxops.pad, add.ours, jaxops.relu, jaxops.abs_criterion),
        "JAX": contender(jnp.pad, add.jax, jax.nn.relu, OPERATORS["abs_criterion"].jax),
    }


def networks() -> Iterator[Case]:
    """Ten dense layers, whose floor has no activation; and four convolutions."""
    sizes = list(map(ways.filling_the_device, ((8000, 24), (4000, 48), (2000, 96), (700, 200))))
    smooth, others = ("gelu", "silu", "mish"), ("relu", "tanh", "sigmoid", "elu", "softplus")
    for scanned, name in itertools.product((True, False), smooth + others):
        form = "scanned" if scanned else "unrolled"
        for rows, width in (*sizes, (32, 20), (60, 50), (200, 70)):
            family = f"{form}, {'gelu, silu and mish' if name in smooth else 'other activations'}"
            yield Case(
                f"{name}, {form}, {rows} rows of {width}",
                functools.partial(_perceptrons, name, rows, width, scanned),
                family if (rows, width) in sizes else f"{form}, small",
            )
    images = {"NHWC": [(4, 20, 20, 6), (4, 90, 70, 8)], "NCHW": [(4, 6, 20, 20), (4, 8, 90, 70)]}
    for mode, layout in itertools.product(("reflect", "edge"), images):
        for shape in images[layout]:
            yield Case(
                f"{mode} pad, convolution, add and relu, {layout}{list(shape)}",
                functools.partial(_convolutions, mode, shape, layout),
                "convolutions",
            )
