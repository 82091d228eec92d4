"""A job's way to a pool's worker and back."""

import io
import os
import pickle
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import BuiltinFunctionType, FunctionType
from typing import Any

import cloudpickle

from .._common.failure import ExceptionParts, Pickled, put_together, take_apart
from .._common.pickling import Arrays, is_in_band, loads, reduce_array
from .._native import WorkerHandle
from .chunk import ForEach
from .initializer import initialize, set_state

Call = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]
Answer = tuple[bool, bytes, Arrays]
"""Whether a call failed, and its pickled result or exception."""

# Arguments and results of these types need none of a `Packer`'s care.
_PLAIN = frozenset({type(None), bool, int, float, str, bytes})


def contiguous(arrays: Arrays) -> Arrays:
    # Unlike `ascontiguousarray`, this keeps an array of no dimensions so.
    return [array if array.flags.c_contiguous else array.copy() for array in arrays]


class Packer(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles by name what both processes have, and by value what they may not. Arrays are left out."""

    def __init__(self, main: str | None, has_initializer: bool = False) -> None:
        """`main` names the module whose present functions and classes the workers have too."""
        self._file = io.BytesIO()
        super().__init__(self._file, 5, buffer_callback=is_in_band)
        self._arrays: Arrays = []
        self._has_initializer = has_initializer
        self._named: dict[int, Any] = {}
        """The functions that have gone by name, by their ids."""
        self._main = vars(sys.modules[main]) if main else {}
        kinds = (FunctionType, type)
        self._shared = {name: value for name, value in self._main.items() if isinstance(value, kinds)}

    def twin(self) -> "Packer":
        """Another packer that pickles alike, for another thread."""
        twin = Packer(None, self._has_initializer)
        twin._main, twin._shared, twin._named = self._main, self._shared, self._named
        return twin

    def reducer_override(self, value: Any) -> Any:
        if type(value) is BuiltinFunctionType:
            return NotImplemented
        if type(value) is FunctionType or isinstance(value, type):
            # By value, a function would get a copy of its globals, and not the worker's own.
            is_shared = self._shared.get(name := value.__qualname__) is value is self._main.get(name)
            reduced = NotImplemented if is_shared else super().reducer_override(value)
            if reduced is NotImplemented:
                self._named[id(value)] = value
            if self._has_initializer and type(value) is FunctionType and reduced is not NotImplemented:
                # The last of the six parts of a reduction is the function that sets the state.
                return *reduced[:5], partial(set_state, reduced[5])
            return reduced
        return reduce_array(value, self._arrays)

    def pack(self, value: Any) -> Pickled:
        data, arrays = self._pack(value)
        return data, contiguous(arrays)

    def _pack(self, value: Any) -> Pickled:
        try:
            self.dump(value)
            return self._file.getvalue(), self._arrays.copy()
        finally:
            self._file.seek(0)
            self._file.truncate()
            self._arrays.clear()
            self.globals_ref.clear()
            # Clearing it would keep its size, and cost that much at every later job.
            self.memo: dict[int, Any] = {}

    def pack_plain_call(self, call: Call) -> bytes | None:
        """The pickle of a named function with numbers and strings, which is several times quicker to make.

        It is None for any other call. Any thread may ask.
        """
        function, arguments, keywords = call
        if keywords or id(function) not in self._named or not _PLAIN.issuperset(map(type, arguments)):
            return None
        try:
            return pickle.dumps(call, 5)
        except pickle.PicklingError:
            # Its name has been given to something else.
            return None

    def pack_call(self, call: Call) -> Pickled:
        """Pickles a call, or names the part that cannot be. It copies no array, contiguous or not."""
        try:
            return self._pack(call)
        except Exception as cause:
            function, arguments, keywords = call
            parts = {"function": function, **{f"argument {at}": value for at, value in enumerate(arguments)}}
            parts |= {f"argument `{name}`": value for name, value in keywords.items()}
            culprit = next((name for name, value in parts.items() if not self._can_pack(value)), "arguments")
            raise pickle.PicklingError(f"the job's {culprit} cannot be pickled: {cause}") from cause

    def _can_pack(self, value: Any) -> bool:
        with suppress(Exception):
            return bool(self._pack(value))
        return False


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
        self._pid, self._packer = os.getpid(), Packer(None)
        try:
            setup = self._load_setup()
            self._packer = Packer(setup.main)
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
            if type(result) in _PLAIN:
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
