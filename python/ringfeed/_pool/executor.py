"""`Pool`: a `concurrent.futures.Executor` on ringfeed's workers."""

import itertools
import multiprocessing
import operator
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from functools import partial
from multiprocessing.context import BaseContext
from types import TracebackType
from typing import Any, ParamSpec, TypeVar

from .._common.cores import cores
from .._common.engine import EngineArgument, remote_engine
from .._common.public import public
from .._common.start_method import start_method
from .._native import MAX_WORKERS
from .chunk import ForEach, results_of
from .manager import Manager, PoolOptions, shut_down
from .status import PoolStatus

_P = ParamSpec("_P")
_T = TypeVar("_T")


@public
class Pool(Executor):
    """A `ProcessPoolExecutor` that takes lambdas and closures too, and goes on when a worker dies.

    Arrays travel through shared memory. A job runs at most once, unless `retries` or `backups` is given.

    Args:
        max_workers: The number of workers. The default is this rank's share of the cores.
        mp_context: "fork", "spawn", "forkserver", or a context of `multiprocessing`.
        initializer: Is called in each worker, and in each replacement, before its first job.
        initargs: The arguments of `initializer`.
        threads: Whether the workers are threads, for which nothing is pickled.
        deadline: The seconds that a job may take before its worker is killed.
        retries: How often a job whose worker dies is started again, before it fails with `WorkerDied`.
        backups: Whether a job that runs far longer than the others is started again on an idle worker. The
            slower of the two is killed.
        on_status: Is called with a `PoolStatus` while there are jobs.
        status_every: The seconds between two calls of `on_status`.
        engine: Where the workers run. "ray" or a `ringfeed.ray.Engine` puts them on the nodes of a Ray
            cluster, and by default there are then as many as fit, also on nodes that join later.

    Example:
        >>> with ringfeed.Pool(2, deadline=600) as pool:
        ...     list(pool.map(lambda number: number**2, range(4)))
        [0, 1, 4, 9]
    """

    _manager: Manager | None = None

    def __init__(
        self,
        max_workers: int | None = None,
        mp_context: BaseContext | str | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        *,
        threads: bool = False,
        deadline: float | None = None,
        retries: int = 0,
        backups: bool = False,
        on_status: Callable[[PoolStatus], object] | None = None,
        status_every: float = 10.0,
        engine: EngineArgument = "local",
    ) -> None:
        remote = remote_engine(engine)
        room = remote._fitting() if remote else cores()
        workers = min(room, MAX_WORKERS) if max_workers is None else operator.index(max_workers)
        for is_right, problem in [
            (1 <= workers <= MAX_WORKERS, f"max_workers must be 1 to {MAX_WORKERS}"),
            (deadline is None or deadline > 0, "deadline must be above zero"),
            (deadline is None or not threads, "a deadline needs processes: a thread cannot be killed"),
            (not (threads and remote), "threads run on this machine, and cannot have another engine"),
            (0 <= operator.index(retries) < 2**32, "retries must be 0 or more"),
            (status_every > 0, "status_every must be above zero"),
        ]:
            if not is_right:
                raise ValueError(problem)
        if not all(hook is None or callable(hook) for hook in (initializer, on_status)):
            raise TypeError("initializer and on_status must be callable")
        context = multiprocessing.get_context(mp_context) if isinstance(mp_context, str) else mp_context
        method = start_method(context)
        start = initializer and partial(initializer, *initargs)
        self._options = PoolOptions(
            workers,
            threads,
            method,
            start,
            deadline or 0,
            retries,
            backups,
            on_status,
            status_every,
            remote,
            max_workers is None,
        )
        self._max_workers, self._pid, self._is_shut = workers, os.getpid(), False
        self._starting = threading.Lock()

    def submit(self, fn: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> Future[_T]:
        """Queues a call of `fn` with `args` and `kwargs`, and returns its future.

        The first job starts the workers, which are copies of the program as it is then.
        """
        if os.getpid() != self._pid:
            raise RuntimeError("this pool belongs to the process that made it")
        return (self._manager or self._start()).submit((fn, args, kwargs))

    def _start(self) -> Manager:
        with self._starting:
            if self._is_shut:
                raise shut_down()
            self._manager = self._manager or Manager(self._options)
            return self._manager

    def map(
        self,
        fn: Callable[..., _T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
    ) -> Iterator[_T]:
        """Queues a call of `fn` for each item, and returns an iterator over the results in order.

        Args:
            fn: The function.
            *iterables: One iterable for each of its arguments.
            timeout: The seconds from now after which waiting for a result raises `TimeoutError`.
            chunksize: How many calls travel as one job. Each still succeeds or fails alone.
        """
        if chunksize < 1:
            raise ValueError("chunksize must be >= 1.")
        if chunksize == 1:
            return super().map(fn, *iterables, timeout=timeout)
        calls = zip(*iterables, strict=False)
        chunks = iter(lambda: list(itertools.islice(calls, chunksize)), [])
        for_each = ForEach(fn)
        return results_of(for_each, super().map(for_each, chunks, timeout=timeout))

    def status(self) -> PoolStatus:
        """A `PoolStatus`: how far the jobs have got, and how long each worker takes over one."""
        return self._manager.status() if self._manager else PoolStatus(0, 0, 0, 0, 0, ())

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Takes no more jobs. The workers end after the last.

        Args:
            wait: Whether to return only once the workers have ended.
            cancel_futures: Whether to cancel the jobs that have not started.
        """
        self._end(wait, cancel=cancel_futures)

    def terminate(self) -> None:
        """Cancels every job at once, and kills the processes that are on one."""
        self._end(True, abandon=True)

    def _end(self, wait: bool, **how: bool) -> None:
        if os.getpid() == self._pid:
            with self._starting:
                self._is_shut = True
            if self._manager:
                self._manager.close(**how)
                if wait:
                    self._manager.join()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, stack: TracebackType | None
    ) -> None:
        if isinstance(error, KeyboardInterrupt):
            self.terminate()
        else:
            self.shutdown()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # The manager has been closed by then, and this module's names may be gone.
        if self._manager and not is_finalizing():
            self._end(False)
