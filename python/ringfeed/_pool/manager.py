"""A pool's queue, and the thread that moves its jobs to the workers and their results to the futures.

Only that thread hands jobs out, so a KeyboardInterrupt cannot leave that half done. No lock is
taken for a job, since two threads that contend for one fall into step and then take turns at every job.
Whoever pops a job from a dict has won it.
"""

import itertools
import pickle
import sys
import threading
import time
import traceback
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from .. import _native
from .._common.bootstrap import start
from .._common.engine import RemoteEngine
from .._common.failure import Pickled
from .._common.pickling import Arrays, loads
from .._common.public import public
from .._common.warning import warn
from .arguments import SMALL_BYTES, Arguments, Budget
from .chunk import Chunk, ForEach, Outcome, Rest, outcome_of
from .packer import Call, Packer, contiguous
from .status import PoolStatus, WorkerStatus
from .worker import JobWorker, Raised, WorkerSetup


@public
class WorkerDied(RuntimeError):
    """The error of a `Pool`'s job whose every attempt ended with its worker's death or its deadline.

    Attributes:
        history: How each attempt ended.

    Example:
        >>> import os
        >>> with ringfeed.Pool(1, retries=1) as pool:
        ...     error = pool.submit(os._exit, 1).exception()
        >>> isinstance(error, ringfeed.WorkerDied), len(error.history)
        (True, 2)
    """

    def __init__(self, history: list[str]) -> None:
        super().__init__(history)
        self.history = history

    def __str__(self) -> str:
        if len(self.history) == 1:
            return f"the job lost its worker; if jobs are safe to repeat, pass `retries`\n{self.history[0]}"
        attempts = (f"\nattempt {number}: {death}" for number, death in enumerate(self.history, 1))
        return f"the job lost {len(self.history)} workers{''.join(attempts)}"


@dataclass(frozen=True)
class PoolOptions:
    workers: int
    has_threads: bool
    start_method: str | None
    initializer: Callable[[], object] | None
    deadline: float
    retries: int
    backups: bool
    on_status: Callable[[PoolStatus], object] | None
    status_every: float
    engine: RemoteEngine | None
    fills_cluster: bool
    """Whether the user has left the number of workers open."""


class Job(Future[Any]):
    """It counts as pending until its end, so that it can be cancelled until a worker really starts it."""

    manager: "Manager"
    number: int
    call: Call | None = None
    """What a thread runs."""
    packed: Pickled | Arguments | None = None
    """What a process is sent."""
    chunk: Chunk | None = None
    is_sending = False
    is_rest = False
    """Whether it is the rest of a chunk whose worker died, which counts as started."""

    def cancel(self) -> bool:
        if self.manager.withdraw(self):
            self.drop()
        return self.cancelled()

    def running(self) -> bool:
        return self.manager.scheduler.is_running(self.number) and not self.done()

    def drop(self) -> None:
        self.call = self.packed = self.chunk = None
        if super().cancel():
            self.set_running_or_notify_cancel()


class Manager:
    def __init__(self, options: PoolOptions) -> None:
        self._options, self._numbers, self._submitted = options, itertools.count(), 0
        self._queue: deque[Job] = deque()
        self._open: dict[int, Job] = {}
        # The jobs that have been neither cancelled nor taken up for sending.
        self._unsent: dict[int, Job] = {}
        self._refusal: Callable[[], Exception] | None = None
        self._is_abandoned = False
        self._reported = time.monotonic()

        # A spawned worker has the main module only if it can import it.
        is_shared = options.start_method == "fork" or hasattr(sys.modules["__main__"], "__file__")
        setup = WorkerSetup("__main__" if is_shared and not options.engine else None, options.initializer)
        self._packer = Packer(setup.main, options.initializer is not None)
        # Whoever pickles takes one of these out, since several threads may submit at once.
        self._free_packers = [self._packer.twin()]
        self._budget = Budget()
        self._relay: Any = None
        self.scheduler: _native.Scheduler = (
            options.engine._scheduler(options) if options.engine else self._start_here(setup)
        )
        self._thread = threading.Thread(target=self._tend, name="ringfeed-pool", daemon=True)
        self._thread.start()
        _MANAGERS.add(self)

    def _start_here(self, setup: WorkerSetup) -> _native.Scheduler:
        options = self._options
        group = _native.WorkerGroup.jobs((options.workers, options.workers), options.deadline)
        self._relay = None if options.has_threads else start(group, JobWorker, setup, options.start_method)
        handles = [group.worker(number) for number in range(options.workers if options.has_threads else 0)]
        scheduler = _native.Scheduler(group, options.retries, options.backups)
        for handle in handles:
            name = f"ringfeed-worker-{handle.number}"
            threading.Thread(target=self._work, args=(handle,), name=name, daemon=True).start()
        return scheduler

    def submit(self, call: Call) -> Job:
        job = Job()
        job.manager, problem = self, None
        if self._options.has_threads:
            job.call = call
        else:
            try:
                self._prepare(job, call)
            except Exception as error:
                problem = error
        number = job.number = next(self._numbers)
        try:
            self._open[number] = self._unsent[number] = job
            # The thread ends only after it has set this and then found no job open.
            if self._refusal:
                raise self._refusal()
            if problem:
                self._fail(job, problem)
            else:
                self._queue.append(job)
        except BaseException:
            self.withdraw(job)
            raise
        self._submitted = max(self._submitted, number + 1)
        try:
            # Whoever queued the first job wakes the thread, which then goes on until the queue is empty.
            if self._queue[0] is job:
                self.scheduler.wake()
        except IndexError:
            pass
        return job

    def _prepare(self, job: Job, call: Call) -> None:
        """Pickles `call` now, so that the job gets its arguments as they are at this moment."""
        plain = self._packer.pack_plain_call(call)
        data, arrays = packed = (plain, []) if plain else self._pack(call)
        job.packed = Arguments(call, packed, self._budget) if arrays or len(data) > SMALL_BYTES else packed
        if type(call[0]) is ForEach:
            job.chunk = Chunk(call[0], len(call[1][0]))

    def _pack(self, call: Call) -> Pickled:
        try:
            packer = self._free_packers.pop()
        except IndexError:
            packer = self._packer.twin()
        packed = packer.pack_call(call)
        self._free_packers.append(packer)
        return packed

    def withdraw(self, job: Job) -> bool:
        # The rest of a chunk is marked before it gets its new number.
        number = job.number
        if job.is_rest:
            return False
        is_unsent = self._unsent.pop(number, None)
        while not is_unsent and job.is_sending:
            time.sleep(0)
        return bool((is_unsent or self.scheduler.cancel(number)) and self._open.pop(number, None))

    def status(self) -> PoolStatus:
        in_flight, retries, backups, workers = self.scheduler.status()
        submitted, unfinished = self._submitted, len(self._open)
        counts = submitted, max(0, submitted - unfinished), in_flight, retries, backups
        nodes = self.scheduler.nodes() if self._options.engine else ()  # type: ignore[attr-defined]
        return PoolStatus(*counts, tuple(WorkerStatus(*worker) for worker in workers), nodes)

    def close(self, *, cancel: bool = False, abandon: bool = False) -> None:
        self._refusal = self._refusal or shut_down
        self._is_abandoned |= abandon
        for job in reversed(list(self._open.values())) if cancel else ():
            job.cancel()
        self.scheduler.wake()

    def join(self) -> None:
        try:
            if self._thread is not threading.current_thread():
                self._thread.join()
        except KeyboardInterrupt:
            self.close(abandon=True)
            raise

    def _tend(self) -> None:
        cause: BaseException | None = None
        try:
            self.scheduler.tend(self._turn)
        except BaseException as error:
            cause = error

        def broken() -> Exception:
            return BrokenExecutor(f"the pool has ended: {cause}")

        self._refusal = broken if cause else self._refusal
        self.scheduler.close()
        for jobs in (self._queue, self._unsent):
            jobs.clear()
        for number in list(self._open):
            if job := self._open.pop(number, None):
                _settle(job, True, broken()) if cause else job.drop()
        if self._relay:
            self._relay.join(1)

    def _turn(self, ended: list[tuple[int, Any]], notices: list[str]) -> bool:
        """Hands out jobs and delivers results. Returns whether the pool goes on."""
        queue, options = self._queue, self._options
        # The workers are fed first, since results take a while to open.
        while queue and self.scheduler.wants_more() and not self._is_abandoned:
            self._send(queue.popleft())
        ended.reverse()
        while ended:
            self._receive(*ended.pop())
        for notice in notices:
            # Under `-W error`, there is nobody to catch it.
            with suppress(RuntimeWarning):
                warn(notice)
        if options.on_status and self._open and time.monotonic() >= self._reported + options.status_every:
            try:
                options.on_status(self.status())
            except Exception:
                traceback.print_exc()
            self._reported = time.monotonic()
        return not self._is_abandoned and (not self._refusal or bool(self._open))

    def _send(self, job: Job) -> None:
        kept, chunk = (b"%d" % job.number, []) if job.call else job.packed, job.chunk
        if kept is None:
            return
        try:
            data, arrays, serials = (
                (*kept.packed(self._pack), kept.serials) if isinstance(kept, Arguments) else (*kept, [])
            )
            if chunk and chunk.outcomes:
                (data, arrays), serials = self._packer.pack(Rest(data, arrays, len(chunk.outcomes))), []
            job.is_sending = True
            try:
                if self._unsent.pop(job.number, None):
                    self.scheduler.submit(job.number, data, arrays and contiguous(arrays), serials)
            finally:
                job.is_sending = False
            if chunk:
                self.scheduler.inherit(job.number, chunk.deaths)
            else:
                job.packed = None
        except Exception as error:
            self.scheduler.cancel(job.number)
            self._fail(job, error)

    def _fail(self, job: Job, error: Exception) -> None:
        self._unsent.pop(job.number, None)
        self._receive(job.number, error)

    def _receive(
        self, number: int, outcome: bytes | _native.BatchReader | tuple[list[Pickled], list[str]] | Exception
    ) -> None:
        if not (job := self._open.get(number)):
            return
        if isinstance(outcome, bytes):
            result = (
                vars(job)[f"worker {int(outcome)}"] if self._options.has_threads else _opened(outcome, [])
            )
        elif isinstance(outcome, _native.BatchReader):
            result = _opened(outcome.note, outcome.arrays())
        elif isinstance(outcome, Exception):
            result = True, outcome
        elif job.chunk:
            return self._receive_chunk(job, job.chunk, *outcome)
        else:
            result = True, WorkerDied(outcome[1])
        if job.chunk:
            # The failure of what was left of a chunk comes after the results that it has.
            result = False, [*job.chunk.outcomes, result]
        if self._open.pop(number, None):
            _settle(job, *result)

    def _receive_chunk(self, job: Job, chunk: Chunk, results: list[Pickled], deaths: list[str]) -> None:
        """Takes the results of a chunk's finished calls, and queues the calls that a death has left."""
        chunk.outcomes += [_opened(*result) for result in results]
        has_failed = len(chunk.outcomes) < chunk.length and len(deaths) > self._options.retries
        if has_failed:
            chunk.outcomes.append((True, WorkerDied(deaths)))
        chunk.deaths = [] if has_failed else deaths
        # Once the caller has gone, a function that kills every worker is not tried on every argument.
        is_futile = has_failed and not results and chunk.for_each.is_abandoned
        number, is_over = job.number, len(chunk.outcomes) == chunk.length or is_futile
        if not is_over:
            # The caller learns of a failure at once, so the rest then needs a future of its own.
            rest = Job() if has_failed else job
            rest.manager, rest.packed, rest.chunk = self, job.packed, chunk
            self._queue_rest(rest)
        if self._open.pop(number, None) and (is_over or has_failed):
            _settle(job, False, chunk.outcomes.copy())

    def _queue_rest(self, job: Job) -> None:
        job.is_rest = True
        number = job.number = next(self._numbers)
        self._open[number] = self._unsent[number] = job
        self._submitted = max(self._submitted, number + 1)
        self._queue.appendleft(job)
        self.scheduler.wake()

    def _work(self, handle: _native.WorkerHandle) -> None:
        """The life of a worker that is a thread. Nothing is pickled: it is sent a job's number."""
        start = outcome_of(self._options.initializer or object, (), {})

        def work(data: bytes, _: Arrays) -> tuple[bool, bytes, Arrays]:
            job = self._open.get(int(data))
            result = outcome_of(*call) if job and (call := job.call) and not start[0] else start
            if job:
                # A backup has a result of its own.
                vars(job)[f"worker {handle.number}"] = result
            return result[0], b"%d" % handle.number, []

        handle.serve_jobs(work, None)


def shut_down() -> Exception:
    return RuntimeError("cannot schedule new futures after shutdown")


def _opened(data: bytes, arrays: Arrays) -> Outcome:
    try:
        result = loads(data, arrays)
    except BaseException as cause:
        error = pickle.UnpicklingError(f"the job's result cannot be unpickled: {cause!r}")
        error.__cause__ = cause
        return True, error
    return (True, result.exception()) if type(result) is Raised else (False, result)


def _settle(job: Job, has_failed: bool, value: Any) -> None:
    job.call = job.packed = job.chunk = None
    try:  # noqa: SIM105, since `suppress` would cost a tenth of an empty job
        job.set_exception(value) if has_failed else job.set_result(value)
    except InvalidStateError:
        pass


_MANAGERS = weakref.WeakSet[Manager]()


def _at_exit() -> None:
    """Waits for the jobs, as the standard executors do, unless Ctrl+C is what ends the program."""
    is_interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    # In a forked child, the threads are gone.
    for manager in [manager for manager in _MANAGERS if manager._thread.is_alive()]:
        manager.close(abandon=is_interrupted)
        manager.join()


# Unlike atexit's, this runs while other threads and multiprocessing's children are still there.
threading._register_atexit(_at_exit)  # type: ignore[attr-defined]
