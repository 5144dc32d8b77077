"""Solvers and simulators: batches on other processes, and products that share a factorisation."""

import contextlib
import functools
import importlib.util
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
import scipy.sparse.linalg

import jaxops
from benchmarks import simulator, ways
from benchmarks.race import OURS, Case, Contender

SIDE, PARAMETERS = 100, 5


def _pool() -> Executor:
    return ProcessPoolExecutor(2, multiprocessing.get_context("spawn"))


@contextlib.contextmanager
def _dask() -> Iterator[Executor]:
    from distributed import Client

    with Client(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    ) as client:
        yield client.get_executor()


def _batch(executor: Executor, count: int, seconds: float) -> dict[str, Contender]:
    """Times are for one element."""
    x = ways.normal((count,))
    fn = functools.partial(simulator.simulate, steps=simulator.steps_for(seconds))
    ours, alone = (
        jaxops.custom_op(fn, signature="()->()", executor=pool) for pool in (executor, None)
    )
    numbers = x.tolist()
    chunks = {"chunksize": count // 16} if isinstance(executor, ProcessPoolExecutor) else {}
    contenders = {
        OURS: ways.compiled(ours, x, steps=count),
        "one process": ways.compiled(alone, x, steps=count),
    }
    if seconds:
        contenders["bare executor"] = Contender(
            lambda: list(executor.map(fn, numbers, **chunks)), count
        )
    for _ in range(5):  # Until every worker has started.
        contenders[OURS].run()
    return contenders


def _laplacian() -> Any:
    line = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(SIDE, SIDE))
    return scipy.sparse.kronsum(line, line, "csc")


def _times_matrix(u: jax.Array, reaction: jax.Array) -> jax.Array:
    grid = jnp.pad(u.reshape(SIDE, SIDE), 1)
    around = grid[:-2, 1:-1] + grid[2:, 1:-1] + grid[1:-1, :-2] + grid[1:-1, 2:]
    return (4 + reaction) * u - around.ravel()


def _solves() -> dict[str, Any]:
    """`(laplacian + diag(reaction)) u = source`, with `def_solve` and by hand."""
    laplacian = _laplacian()

    def factorise(reaction: Any) -> Any:
        matrix = laplacian + scipy.sparse.diags_array(np.asarray(reaction, float))
        return scipy.sparse.linalg.splu(matrix.tocsc())

    @jaxops.custom_op(host_dtype=np.float64)
    def ours(reaction: np.ndarray, source: np.ndarray, *, ctx: Any) -> np.ndarray:
        ctx.lu = factorise(reaction)
        return ctx.lu.solve(source)

    ours.def_implicit(lambda u, reaction, source: _times_matrix(u, reaction) - source)
    ours.def_solve(lambda rhs, ctx: ctx.lu.solve(rhs))  # The matrix is symmetric.

    def on_host(reaction: Any, rhs: Any) -> np.ndarray:
        return factorise(reaction).solve(np.asarray(rhs, float)).astype(np.float32)

    def by_hand(reaction: jax.Array, source: jax.Array) -> jax.Array:
        def solve(_: Any, rhs: jax.Array) -> jax.Array:
            like = jax.ShapeDtypeStruct(rhs.shape, rhs.dtype)
            return jax.pure_callback(on_host, like, reaction, rhs, vmap_method="sequential")

        matrix = functools.partial(_times_matrix, reaction=reaction)
        return jax.lax.custom_linear_solve(matrix, source, solve, symmetric=True)

    return {OURS: ours, "by hand": by_hand}


def _fit(way: str) -> dict[str, Contender]:
    size = SIDE * SIDE
    source, measured = jnp.ones(size), ways.normal((size,))

    def gauss_newton(solve: Any, log_reaction: jax.Array) -> jax.Array:
        misfit, linear = jax.linearize(lambda p: solve(jnp.exp(p), source) - measured, log_reaction)
        transposed = jax.linear_transpose(linear, log_reaction)
        normal = lambda v: transposed(linear(v))[0] + 1e-3 * v  # noqa: E731
        return jax.scipy.sparse.linalg.cg(normal, -transposed(misfit)[0], tol=0, maxiter=20)[0]

    def hessian(solve: Any, parameters: jax.Array) -> jax.Array:
        def loss(p: jax.Array) -> jax.Array:
            reaction = jnp.repeat(jnp.exp(p), size // PARAMETERS)
            return jnp.sum((solve(reaction, source) - measured) ** 2)

        return jax.hessian(loss)(parameters)

    step, count = (hessian, PARAMETERS) if way == "Hessian" else (gauss_newton, size)
    start = ways.normal((count,))
    return {k: ways.compiled(functools.partial(step, fn), start) for k, fn in _solves().items()}


def solvers() -> Iterator[Case]:
    """A sparse solve of 10,000 unknowns, and a pure-Python simulator on two processes."""
    for way in ("Gauss-Newton step, 20 CG iterations", "Hessian"):
        yield Case(way, functools.partial(_fit, way), "sparse solve")
    executors = {"process pool": _pool}
    if importlib.util.find_spec("distributed") is not None:
        executors["Dask"] = _dask
    for name, make in executors.items():
        with make() as executor:
            batch = functools.partial(_batch, executor)
            yield Case(f"{name}, 128 calls of 5 ms", functools.partial(batch, 128, 5e-3), name)
            for count in (16, 4096):
                build = functools.partial(batch, count, 0)
                yield Case(f"{name}, {count} empty calls", build, f"{name}, overhead")
