"""Whether cost grows faster than the work. The peer is jaxops on a tenth of it, times ten."""

import functools
from collections.abc import Callable, Iterator

import jax

import jaxops
from benchmarks import bridge, networks, ways
from benchmarks.operators import OPERATORS
from benchmarks.race import OURS, Case, Contender
from benchmarks.ways import Function


def _on_rows(fn: Function, row: tuple[int, ...], rows: int, way: str = "grad") -> Contender:
    x = ways.normal((rows, *row))
    return ways.called(way, fn, [x], ways.normal(jax.eval_shape(fn, x).shape))


def _on_leaves(fn: Function, leaves: int) -> Contender:
    tree = [ways.normal((16,)) for _ in range(leaves)]
    return ways.called("grad", fn, [tree], tree)


def _tenfold(make: Callable[[int], Contender], size: int) -> dict[str, Contender]:
    return {OURS: make(size), "a tenth, ten times": make(size // 10)._replace(steps=0.1)}


def scaling() -> Iterator[Case]:
    """Ten times the usual size, 1,000 leaves, and 100 layers."""
    partial, square = functools.partial, bridge.square()
    each_leaf = partial(jax.tree.map, jaxops.gelu)
    cases = {
        "gelu, 160 MB": (partial(_on_rows, jaxops.gelu, (10_000,)), 4000),
        "reflect pad, 160 MB": (partial(_on_rows, OPERATORS["pad reflect"].ours, (100, 100)), 4000),
        "custom op, 160 MB": (partial(_on_rows, square, (10_000,)), 4000),
        "custom op, vmap over 10,000 rows": (partial(_on_rows, square, (16,), way="vmap"), 10_000),
        "custom op, 1,000 leaves": (partial(_on_leaves, bridge.over_leaves()[0]), 1000),
        "gelu, 1,000 leaves": (partial(_on_leaves, each_leaf), 1000),
    }
    for name, fn in (("gelu", jaxops.gelu), ("custom op", square)):
        for form in ("scanned", "unrolled"):
            network = partial(_layers, fn, form == "scanned")
            cases[f"{name}, 100 {form} layers"] = (network, 100)
    for name, (make, size) in cases.items():
        yield Case(name, partial(_tenfold, make, size), "ten times the work")


def _layers(fn: Function, scanned: bool, layers: int) -> Contender:
    return networks.perceptron(lambda x: fn(jaxops.tanh(x)), 64, 32, layers, scanned)
