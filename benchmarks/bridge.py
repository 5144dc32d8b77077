"""`custom_op` beside a hand-written `pure_callback` and JAXbind."""

import functools
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
import scipy.sparse

import jaxops
from benchmarks import peers, ways
from benchmarks.race import OURS, Case, Contender
from benchmarks.ways import Function

SMALL, MEDIUM, LARGE, ROWS = (16,), (30_000,), (3_000_000,), (1000, 16)


def _square(x: np.ndarray) -> np.ndarray:
    return x * x


def _square_backward(grad: np.ndarray, x: np.ndarray) -> np.ndarray:
    return (x + x) * grad


def square(compile: Function = lambda fn: fn, **options: Any) -> jaxops.CustomOp:
    op = jaxops.custom_op(compile(_square), **options)
    op.def_backward(compile(_square_backward))
    op.def_tangent(compile(lambda tangents, x: (x + x) * tangents[0]))
    return op


def _square_in_place(compile: Function = lambda fn: fn) -> jaxops.CustomOp:
    def forward(x: np.ndarray, *, out: np.ndarray) -> None:
        np.multiply(x, x, out)

    def backward(grad: np.ndarray, x: np.ndarray, *, out: np.ndarray) -> None:
        np.multiply(np.add(x, x, out), grad, out)

    op = jaxops.custom_op(compile(forward), zero_copy=True)
    op.def_backward(compile(backward))
    return op


def _square_with_ctx() -> jaxops.CustomOp:
    @jaxops.custom_op
    def op(x: np.ndarray, *, ctx: Any) -> np.ndarray:
        ctx.slope = x + x
        return x * x

    op.def_backward(lambda grad, ctx: ctx.slope * grad)
    return op


def _with_keyword() -> dict[str, Contender]:
    """An eager call with a sparse matrix as a keyword, beside one with a number."""
    op, x = jaxops.custom_op(lambda x, *, extra: x * x), ways.normal(SMALL)
    extras = {OURS: scipy.sparse.eye_array(10_000, format="csr"), "a number": 1.0}
    return {name: ways.eager(functools.partial(op, extra=v), x) for name, v in extras.items()}


def _square_traced() -> jaxops.CustomOp:
    op = jaxops.custom_op(_square)
    op.def_backward(_square_backward, traced=True)
    return op


def _square_peers(way: str, dtype: str, vectorized: bool) -> dict[str, Function]:
    def forward(out: Any, args: Any, _: Any) -> None:
        np.multiply(args[0], args[0], out[0])

    def derivative(out: Any, args: Any, _: Any) -> None:
        np.multiply(np.add(args[0], args[0], out[0]), args[1], out[0])

    method = "broadcast_all" if vectorized else "sequential"
    hand = peers.hand_written(_square, lambda *args: (_square_backward(*args),), method)
    found = {"by hand": peers.hand_written_jvp(_square, _square_backward) if way == "jvp" else hand}
    if dtype == "float32" and ways.can_race("jaxbind"):  # It has no half precision.
        found["JAXbind"] = peers.bound(forward, derivative, derivative, vectorized)
    return found


def _race(way: str, ops: dict[str, Function], args: Sequence[Any]) -> dict[str, Contender]:
    cotangent = jax.tree.map(lambda x: ways.normal(x.shape, x.dtype), args[-1])
    return {name: ways.called(way, op, args, cotangent) for name, op in ops.items()}


def _squares(
    family: str,
    make: Callable[[], Function],
    runs: Sequence[tuple[str, tuple[int, ...]]],
    dtype: str = "float32",
) -> Iterator[Case]:
    def build(way: str, shape: tuple[int, ...]) -> dict[str, Contender]:
        ops = {OURS: make(), **_square_peers(way, dtype, vectorized="vectorized" in family)}
        return _race(way, ops, [ways.normal(shape, dtype)])

    for way, shape in runs:
        label = f"{family}, {way}, {dtype}{list(shape)}"
        yield Case(label, functools.partial(build, way, shape), family)


def _solves(way: str, batch: tuple[int, ...], n: int) -> dict[str, Contender]:
    """The peers have nowhere to keep SciPy's factors, so their backward makes them again."""

    def gradients(lu: Any, grad: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        adjoint = scipy.linalg.lu_solve(lu, grad, trans=1)
        return -np.outer(adjoint, x), adjoint

    @jaxops.custom_op(signature="(n,n),(n)->(n)")
    def solve(a: np.ndarray, b: np.ndarray, *, ctx: Any) -> np.ndarray:
        ctx.lu = scipy.linalg.lu_factor(a)
        return scipy.linalg.lu_solve(ctx.lu, b)

    solve.def_backward(lambda grad, output, ctx: gradients(ctx.lu, grad, output))

    def forward(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return scipy.linalg.lu_solve(scipy.linalg.lu_factor(a), b)

    def backward(grad: np.ndarray, a: np.ndarray, b: np.ndarray) -> Any:
        lu = scipy.linalg.lu_factor(a)
        return gradients(lu, grad, scipy.linalg.lu_solve(lu, b))

    def write_forward(out: Any, args: Any, _: Any) -> None:
        out[0][...] = forward(*args)

    def write_backward(out: Any, args: Any, _: Any) -> None:
        out[0][...], out[1][...] = backward(args[2], *args[:2])

    ops = {OURS: solve, "by hand": peers.hand_written(forward, backward)}
    if ways.can_race("jaxbind"):
        ops["JAXbind"] = peers.bound(write_forward, write_backward, None)
    return _race(way, ops, [ways.normal((*batch, n, n)) + n * jnp.eye(n), ways.normal((*batch, n))])


def over_leaves() -> tuple[Function, Function]:
    """The square of each array in a list: ours, and by hand."""

    def forward(xs: list[np.ndarray]) -> list[np.ndarray]:
        return list(map(_square, xs))

    def backward(grad: list[np.ndarray], xs: list[np.ndarray]) -> tuple[list[np.ndarray]]:
        return (list(map(_square_backward, grad, xs)),)

    op = jaxops.custom_op(forward, infer=lambda xs: xs)
    op.def_backward(backward)
    return op, peers.hand_written(forward, backward)


def _pytree() -> dict[str, Contender]:
    ops = dict(zip((OURS, "by hand"), over_leaves(), strict=True))
    return _race("grad", ops, [[ways.normal(SMALL) for _ in range(20)]])


def _linear() -> dict[str, Contender]:
    def transpose(grad: np.ndarray) -> np.ndarray:
        return grad[::-1].cumsum()[::-1]

    op = jaxops.custom_op(lambda x: x.cumsum(), linear="x")
    op.def_backward(transpose)
    hand = peers.hand_written(np.cumsum, lambda grad, x: (transpose(grad),))
    return _race("loop", {OURS: op, "by hand": hand}, [ways.normal(SMALL)])


def _sharded() -> dict[str, Contender]:
    mesh = jax.make_mesh((jax.device_count(),), ("i",), (jax.sharding.AxisType.Explicit,))
    x = jax.device_put(ways.normal((16 * mesh.size,)), jax.NamedSharding(mesh, jax.P("i")))
    ops = {OURS: square(), **_square_peers("grad", "float32", vectorized=False)}
    # The peers' results lack the varying axes, so they need the check off.
    specs = {"mesh": mesh, "in_specs": jax.P("i"), "out_specs": jax.P("i"), "check_vma": False}
    return {
        name: ways.called("grad", jax.shard_map(op, **specs), [x], x) for name, op in ops.items()
    }


def bridge() -> Iterator[Case]:
    """`x * x`, and a SciPy solve, with each option."""
    loop, large, rows = ("loop", SMALL), ("grad", LARGE), ("vmap", ROWS)
    each_way = [(way, SMALL) for way in ("eager", "eager grad", "jit", "grad", "jvp")]
    yield from _squares("default", square, [loop, *each_way, ("loop", MEDIUM), large, rows])
    yield from _squares("default", square, [loop, large], "bfloat16")
    yield from _squares("zero_copy", _square_in_place, [loop, ("loop", MEDIUM), large])
    yield from _squares("vectorized", functools.partial(square, vectorized=True), [rows])
    yield from _squares("ctx", _square_with_ctx, [loop, large, rows])
    yield from _squares("traced backward", _square_traced, [loop, rows])
    yield from _squares("numeric", lambda: square().def_numeric_gradient(), [("grad", (4,))])
    for name, value in (
        ("host_dtype", np.float64),
        ("thread_safe", True),
        ("executor", ThreadPoolExecutor(1)),
        ("transport", "pure_callback"),
    ):
        yield from _squares(name, functools.partial(square, **{name: value}), [loop])
    for way, batch, n in (("grad", (), 8), ("grad", (), 300), ("vmap", (100,), 24)):
        build = functools.partial(_solves, way, batch, n)
        yield Case(f"solve with ctx, {way}, float32{[*batch, n, n]}", build, "solve")
    yield Case("object as a keyword, eager", _with_keyword, "keyword")
    yield Case("20 leaves, grad", _pytree, "pytree")
    yield Case("linear, loop, float32[16]", _linear, "linear")
    yield Case("shard_map, grad, float32[16]", _sharded, "shard_map")


def numba() -> Iterator[Case]:
    """`x * x` in Numba, beside the peers in NumPy."""
    if importlib.util.find_spec("numba") is None:
        return
    from numba import njit

    runs = [("loop", SMALL), ("eager", SMALL), ("loop", MEDIUM), ("grad", LARGE), ("vmap", ROWS)]
    yield from _squares("Numba", functools.partial(square, njit), runs)
    yield from _squares("Numba, zero_copy", functools.partial(_square_in_place, njit), runs[::3])
