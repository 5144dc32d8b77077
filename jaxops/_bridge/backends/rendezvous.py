"""Keeping the devices of one program together across a call to the host.

XLA aborts the process when a device waits too long in a collective, as it would for one whose call
is slow or has failed. So each device waits here for the others, and all fail if one does.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any

from jaxops._bridge.snapshots import same_bits

_PATIENCE_SECONDS = 2.0
"""How long to wait for a device that is not in any call. Under `shard_map` it may never come."""
_PATIENCE_AFTER_FAILURE_SECONDS = 10.0
_REGAINED_SECONDS = 1e-4

_changed = threading.Condition()
_working = 0
"""How many devices are in a call, of any op."""


class Round:
    """The calls that the devices make at one point of a program."""

    def __init__(self) -> None:
        self.arrived = self.finished = 0
        self.is_over = False
        self.failure: str | None = None
        self.first: Sequence[Any] | None = None
        """The buffers of the first device to arrive, from when it has filled them."""


class Rendezvous:
    def __init__(self, devices: int) -> None:
        self._devices, self._round, self._patience = devices, Round(), _PATIENCE_SECONDS

    def arrive(self) -> tuple[Round, bool]:
        """The round to leave, and whether this device is the first in it."""
        global _working
        with _changed:
            if self._round.is_over or self._round.arrived == self._devices:
                self._round = Round()
            self._round.arrived += 1
            _working += 1
            return self._round, self._round.arrived == 1

    def leave(self, round: Round, failure: str | None) -> str | None:
        """Wait for the other devices, and return the failure of any."""
        global _working
        with _changed:
            _working -= 1
            round.finished += 1
            round.failure = round.failure or failure
            if round.finished == self._devices:
                round.is_over = True
                self._patience = min(self._patience + _REGAINED_SECONDS, _PATIENCE_SECONDS)
            _changed.notify_all()
            while not round.is_over:
                patience = _PATIENCE_AFTER_FAILURE_SECONDS if round.failure else self._patience
                if not _changed.wait(None if _working else patience) and not _working:
                    # Devices that take different paths would otherwise stall at every call.
                    round.is_over, self._patience = True, self._patience / 8
                    _changed.notify_all()
            round.first = None
            return round.failure

    def around(self, call: Callable[..., None], shared_operands: int | None) -> Callable[..., None]:
        """`call`, in step with the others. If they have the same operands, only the first runs."""

        def in_step(context: Any, *buffers: Any) -> None:
            (round, is_first), failure = self.arrive(), None
            try:
                is_copy = shared_operands is not None and not is_first
                if not (is_copy and _copy_first(round, buffers, shared_operands or 0)):
                    call(context, *buffers)
                if is_first:
                    round.first = buffers
            except BaseException as error:
                failure = str(error) or repr(error)
            del buffers
            if failure := self.leave(round, failure):
                raise RuntimeError(failure)

        return in_step


def _copy_first(round: Round, buffers: Sequence[Any], operands: int) -> bool:
    """Take the first device's results, or its failure. It stays while this one is working."""
    with _changed:
        _changed.wait_for(lambda: round.finished)
    if round.first is None:
        return round.failure is not None
    pairs = [(a.__array__(), b.__array__()) for a, b in zip(buffers, round.first, strict=True)]
    if not all(same_bits(*pair) for pair in pairs[:operands]):
        return False
    for own, first in pairs[operands:]:
        own[...] = first
    return True
