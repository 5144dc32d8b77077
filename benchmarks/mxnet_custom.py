"""`jaxops.mxnet` beside MXNet, which needs an old NumPy and so runs in a process of its own."""

import functools
import os
import subprocess
from collections.abc import Iterator

import jaxops.mxnet as mx
from benchmarks import mxnet_square, ways
from benchmarks.race import OURS, Case, Contender


@functools.cache
def _server(python: str) -> subprocess.Popen[bytes]:
    command = [python, mxnet_square.__file__]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)


def _ask(python: str, request: bytes) -> None:
    _server(python).stdin.write(request)
    if not _server(python).stdout.readline():
        raise RuntimeError(f"{python} could not run MXNet. Install mxnet==1.9.1 and numpy==1.23.5.")


def _contenders(way: str) -> dict[str, Contender]:
    op = functools.partial(mx.nd.Custom, op_type="square", is_train=True)
    x, cotangent = (ways.normal((mxnet_square.SIZE,)) for _ in range(2))
    contenders = {OURS: ways.called(way, op, [x], cotangent)}
    if python := os.environ.get("MXNET_PYTHON"):
        request = b"forward\n" if way in ("eager", "jit") else b"both\n"
        contenders["MXNet"] = Contender(
            functools.partial(_ask, python, request), mxnet_square.CALLS
        )
    return contenders


def mxnet() -> Iterator[Case]:
    """A small `CustomOp`. For the peer, set MXNET_PYTHON to a Python that has MXNet."""
    mxnet_square.register(mx)
    for way in ("eager", "eager grad", "jit", "grad", "loop"):
        yield Case(f"square, {way}, float32[16]", functools.partial(_contenders, way), "CustomOp")
