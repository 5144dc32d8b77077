"""Running a batch's elements in other processes, through any `concurrent.futures.Executor`.

Elements travel in chunks. The kernel and the statics go by their digests, and a worker that lacks
one says so and is sent it: an executor offers no way to address a particular worker.
"""

import collections
import concurrent.futures
import contextlib
import hashlib
import itertools
import os
import pickle
import threading
import traceback
import uuid
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxops._bridge.run import interrupts
from jaxops._bridge.run.executors.base import Executor, Mapper, Rows
from jaxops._bridge.run.kernel import Kernel
from jaxops._bridge.run.saved import Saved
from jaxops._bridge.statics import Statics

_CHUNKS_PER_WORKER = 8
"""Several, so that a worker with quick elements does not sit idle."""
_FIRST_CHUNKS = 64
"""Before any worker has answered, their number is unknown."""
_CACHED = 32

_workers: weakref.WeakKeyDictionary[Any, set[Any]] = weakref.WeakKeyDictionary()
"""For each executor, the workers that have answered."""
_sent: weakref.WeakKeyDictionary[Any, collections.deque[bytes]] = weakref.WeakKeyDictionary()
"""For each executor, the digests that its workers probably have."""
_pickled_statics: weakref.WeakKeyDictionary[Statics, "_Parcel"] = weakref.WeakKeyDictionary()


class _Parcel(NamedTuple):
    digest: bytes
    data: bytes | None


class _Reply(NamedTuple):
    worker: Any
    lacks: tuple[bytes, ...]
    outcome: bytes = b""


class InWorkers(Executor):
    runs_in_place = False

    def guard(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        return fn

    def mapper(self, kernel: Kernel, statics: Statics | None) -> Mapper:
        plan, count = self.plan, len(self.plan.operands)
        if statics is not None:  # So that a compiled program fails now, not when it runs.
            self._parcels(kernel, statics)

        def in_workers(statics: Statics, rows: Rows, total: int, done: Any) -> None:
            known = len(_workers.setdefault(self.pool, set()))
            size = -(-total // (_CHUNKS_PER_WORKER * known or _FIRST_CHUNKS))
            remaining = iter(rows)
            chunks = list(iter(lambda: list(itertools.islice(remaining, size)), []))
            types = [(y.shape, y.dtype) for y in chunks[0][0][2 + count :]]
            # Pickled here, since the executor could read the program's buffers too late.
            work = [
                pickle.dumps(([row[1 : 2 + count] for row in chunk], types, statics.digest), -1)
                for chunk in chunks
            ]
            dispatch = _Dispatch(
                self.pool, self._parcels(kernel, statics), work, self.is_thread_safe
            )
            with contextlib.closing(dispatch.outcomes()) as outcomes:
                for chunk, (finished, error) in zip(chunks, outcomes, strict=True):
                    for row, (state, values) in zip(chunk, finished, strict=False):
                        for y, target, value in zip(
                            plan.results, row[2 + count :], values, strict=True
                        ):
                            target[...] = target + value if any(y.summed) else value
                        done(state)
                    if error is not None:
                        raise _rebuilt(*error)

        return in_workers

    def _parcels(self, kernel: Kernel, statics: Statics) -> tuple[_Parcel, _Parcel]:
        """The kernel is pickled for each call, so that workers see what a call here would."""
        parcel = _pickled_statics.get(statics) or self._parcel(statics.values, "a static argument")
        if statics.is_frozen:
            _pickled_statics[statics] = parcel
        return self._parcel(kernel, "its function"), parcel

    def _parcel(self, value: Any, what: str) -> _Parcel:
        import cloudpickle

        try:
            data = cloudpickle.dumps(value)
        except Exception as error:
            raise TypeError(
                f"{self.plan.where}: {what} cannot be pickled for the executor's workers: {error}. "
                "Make locks, files and connections inside the function or in a module that the "
                "workers import, or use a ThreadPoolExecutor."
            ) from error
        return _Parcel(hashlib.sha256(data).digest(), data)


class _Dispatch:
    """Gets each chunk to a worker that has the parcels, sending those as seldom as it can."""

    def __init__(
        self, pool: Any, parcels: Sequence[_Parcel], work: Sequence[bytes], is_thread_safe: bool
    ) -> None:
        self._pool, self._parcels, self._work = pool, parcels, work
        self._is_thread_safe = is_thread_safe
        self._running: dict[Any, tuple[int, bool]] = {}
        """For each future, its chunk, and whether it carries a parcel."""
        self._returned: list[int] = []
        self._lacking: dict[Any, tuple[bytes, ...]] = {}
        self._outcomes: dict[int, bytes] = {}

    def outcomes(self) -> Any:
        """Each chunk's outcome, in order."""
        sent = _sent.setdefault(self._pool, collections.deque(maxlen=_CACHED))
        new = [parcel.digest for parcel in self._parcels if parcel.digest not in sent]
        stop, first_wave = interrupts.for_batch(), max(len(_workers[self._pool]), 2)
        sent.extend(new)
        try:
            for chunk in range(len(self._work)):
                self._submit(chunk, new if chunk < first_wave else ())
            for chunk in range(len(self._work)):
                while chunk not in self._outcomes:
                    interrupts.check(stop)
                    self._collect()
                yield pickle.loads(self._outcomes.pop(chunk))
        except concurrent.futures.BrokenExecutor as error:
            error.add_note(
                "A worker died, as when it runs out of memory or native code crashes. "
                "This executor cannot be used again: declare the op with a new one."
            )
            raise
        except concurrent.futures.CancelledError as error:
            error.add_note("The executor cancelled the work, as it may when it is shut down.")
            raise
        finally:
            for future in self._running:
                future.cancel()

    def _submit(self, chunk: int, enclosed: Sequence[bytes]) -> None:
        parcels = [(p.digest, p.data if p.digest in enclosed else None) for p in self._parcels]
        # Dask takes tasks with equal arguments for one, and would repeat a "lacks".
        arguments = parcels, self._work[chunk], self._is_thread_safe, uuid.uuid4().bytes
        self._running[self._pool.submit(_run_chunk, *arguments)] = chunk, bool(enclosed)

    def _collect(self) -> None:
        concurrent.futures.wait(self._running, 0.2, concurrent.futures.FIRST_COMPLETED)
        has_progressed = False
        # `wait` never reports a future that `shutdown(cancel_futures=True)` has cancelled.
        for future in [future for future in self._running if future.done()]:
            (chunk, _), reply = self._running.pop(future), future.result()
            _workers[self._pool].add(reply.worker)
            if reply.lacks:
                self._lacking[reply.worker] = reply.lacks
                self._returned.append(chunk)
            else:
                self._lacking.pop(reply.worker, None)
                self._outcomes[chunk], has_progressed = reply.outcome, True
        # A worker that lacks a parcel is idle, so it is likely to get the chunk that carries it.
        carriers = sum(carries for _, carries in self._running.values())
        lacked = [digest for digests in self._lacking.values() for digest in digests]
        self._returned.sort(reverse=True)
        for _ in range(min(len(self._lacking) - carriers, len(self._returned))):
            self._submit(self._returned.pop(), lacked)
        while self._returned and (has_progressed or not self._running):
            self._submit(self._returned.pop(), ())


def _rebuilt(pickled: bytes | None, text: str) -> BaseException:
    """A worker's exception, or a stand-in where that does not survive pickling."""
    try:
        error = pickle.loads(pickled or b"")
    except Exception:
        error = RuntimeError(text.strip().rpartition("\n")[2])
    error.add_note(f"In a worker process:\n{text.rstrip()}")
    return error


# The rest runs in a worker.

_unpacked: collections.OrderedDict[bytes, Any] = collections.OrderedDict()
_cache_lock, _user_code_lock = threading.Lock(), threading.RLock()
_PROCESS = uuid.uuid4().int


def _run_chunk(parcels: Sequence[Any], work: bytes, is_thread_safe: bool, _: bytes) -> _Reply:
    import cloudpickle

    worker, finished, failure = (_PROCESS, os.getpid(), threading.get_ident()), [], None
    try:
        with _cache_lock:
            for digest, data in parcels:
                if digest not in _unpacked and data is not None:
                    _unpacked[digest] = pickle.loads(data)
            if lacks := tuple(digest for digest, _ in parcels if digest not in _unpacked):
                return _Reply(worker, lacks)
            for digest, _data in parcels:
                _unpacked.move_to_end(digest)
            kernel, values = (_unpacked[digest] for digest, _ in parcels)
            while len(_unpacked) > _CACHED:
                _unpacked.popitem(last=False)
        rows, types, digest = pickle.loads(work)
        statics = Statics(values, digest)
        with contextlib.nullcontext() if is_thread_safe else _user_code_lock:
            for row in rows:
                results = [np.zeros(*kind) for kind in types]
                state = kernel.step(statics, *row, *results)
                finished.append((state and _packed(state, cloudpickle.dumps), results))
    except BaseException as error:
        failure = None, "".join(traceback.format_exception(error))
        with contextlib.suppress(Exception):
            failure = cloudpickle.dumps(error.with_traceback(None)), failure[1]
    return _Reply(worker, (), pickle.dumps((finished, failure), -1))


def _packed(state: Saved, dumps: Callable[[Any], bytes]) -> Saved:
    """State that travels. What is shared stays behind, since a copy of it could be large."""
    packed = Saved()
    if not state.is_watched:
        with contextlib.suppress(Exception):
            packed.pickled = dumps(vars(state.ctx))
    return packed
