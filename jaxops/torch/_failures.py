"""`nan_on` covers what the PyTorch code raises, and never the adapter's own refusals."""

import dis
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any


class CodeError(Exception):
    """The PyTorch code raised one of `nan_on`. It is the one class that the bridge tolerates."""


@contextmanager
def marking(nan_on: Any, inside: AbstractContextManager[Any]) -> Iterator[None]:
    """Enter `inside`, and raise each of `nan_on` as a `CodeError` unless it is a refusal."""
    try:
        with inside:
            yield
    except nan_on as error:
        if _is_refusal(error):
            raise
        raise CodeError(repr(error)) from error


def _is_refusal(error: BaseException) -> bool:
    """Whether it began at a `raise` here. PyTorch's compiled code has no frame of its own."""
    last: Any = error.__traceback__
    while last.tb_next is not None:
        last = last.tb_next
    is_raise = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    return is_raise and last.tb_frame.f_globals.get("__package__") == __package__
