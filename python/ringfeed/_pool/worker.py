"""A job's way to a pool's worker and back."""

import os
import pickle
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from .._common.failure import ExceptionParts, put_together, take_apart
from .._common.pickling import Arrays, loads
from .._native import WorkerHandle
from .chunk import ForEach
from .initializer import initialize
from .packer import PLAIN, ResultPacker

Answer = tuple[bool, bytes, Arrays]
"""Whether a call failed, and its pickled result or exception."""


class RemoteTraceback(Exception):
    """The cause of an exception that a worker raised."""


@dataclass
class Raised:
    """An exception that travels in place of a job's result."""

    parts: ExceptionParts
    stack: str

    def exception(self) -> BaseException:
        error: BaseException = put_together(self.parts)
        error.__cause__ = RemoteTraceback(f"in the worker:\n{self.stack}")
        return error


@dataclass
class WorkerSetup:
    """What a pool's worker starts with: the main module's name if it has that too, and the initializer."""

    main: str | None
    initializer: Callable[[], object] | None


class JobWorker:
    """What a pool's processes do."""

    def __init__(self, load_setup: Callable[[], WorkerSetup]) -> None:
        self._load_setup = load_setup

    def serve(self, handle: WorkerHandle, crash_stack: str | None) -> None:
        # Otherwise every worker and replacement would draw the same numbers. `random` does this itself.
        if torch := sys.modules.get("torch"):
            torch.default_generator.seed()
        if numpy_random := sys.modules.get("numpy.random"):
            numpy_random.seed()
        self._pid, self._packer = os.getpid(), ResultPacker(None)
        try:
            setup = self._load_setup()
            self._packer = ResultPacker(setup.main)
            if setup.initializer:
                initialize(setup.initializer)
        except BaseException as error:
            error.add_note("It was raised as the pool's worker started.")
            answer = self._failure(error)
            handle.serve_jobs(lambda *_: answer, crash_stack)
        else:
            handle.serve_jobs(self._work, crash_stack)

    def _work(self, data: bytes, arrays: Arrays) -> Answer | Iterator[Answer]:
        try:
            function, arguments, keywords = loads(data, arrays)
        except BaseException as cause:
            problem = f"the job's function or arguments cannot be unpickled in the worker: {cause!r}"
            return self._failure(pickle.UnpicklingError(problem))
        if type(function) is ForEach:
            return (self._answer(function.function, each, keywords) for each in arguments[0])
        return self._answer(function, arguments, keywords)

    def _answer(
        self, function: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Answer:
        try:
            result = function(*arguments, **keywords)
        except BaseException as error:
            return self._failure(error)
        try:
            if type(result) in PLAIN:
                return False, pickle.dumps(result, 5), []
            return False, *self._packer.pack(result)
        except BaseException as cause:
            problem = f"the job's result, a {type(result).__name__}, cannot be pickled: {cause}"
            return self._failure(pickle.PicklingError(problem))

    def _failure(self, error: BaseException) -> Answer:
        if os.getpid() != self._pid:
            # The job forked, and its child is on the way out.
            os._exit(error.code if isinstance(error, SystemExit) and isinstance(error.code, int) else 1)
        stack = "".join(traceback.format_exception(error))
        return True, *self._packer.pack(Raised(take_apart(error, self._packer.pack), stack))
