"""Pickles functions, arguments and results for a process that may lack the program's own definitions."""

import io
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from operator import attrgetter
from types import BuiltinFunctionType, FunctionType
from typing import Any

import cloudpickle

from .._common.failure import Pickled
from .._common.pickling import Arrays, home_of, is_in_band, reduce_array, reduce_visitor, set_visitor_state
from .initializer import set_state

Call = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]

PLAIN = frozenset({type(None), bool, int, float, str, bytes})
"""Arguments and results of these types need none of a `Packer`'s care."""

# A function that has said `from random import random` must draw from the worker's generator, not from a copy.
_GLOBAL_GENERATORS = {
    "Random": ("random", "seed.__self__"),
    "RandomState": ("numpy.random", "random.__self__"),
    "Generator": ("torch", "default_generator"),
}


def _global(module: str, path: str) -> Any:
    return attrgetter(path)(import_module(module))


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
        self._visitors: set[type] = set()
        """The classes that have gone by value, which have to be here when their instances come back."""
        self._main = vars(sys.modules[main]) if main else {}
        kinds = (FunctionType, type)
        self._shared = {name: value for name, value in self._main.items() if isinstance(value, kinds)}

    def twin(self) -> "Packer":
        """Another packer that pickles alike, for another thread."""
        twin = Packer(None, self._has_initializer)
        twin._main, twin._shared, twin._named = self._main, self._shared, self._named
        twin._visitors = self._visitors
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
            if isinstance(value, type) and reduced is not NotImplemented and len(reduced) == 6:
                self._visitors.add(value)
                return *reduced[:5], partial(set_visitor_state, reduced[5], home_of(value))
            return reduced
        place = _GLOBAL_GENERATORS.get(type(value).__name__)
        if place and place[0] in sys.modules and value is _global(*place):
            return _global, place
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
        if keywords or id(function) not in self._named or not PLAIN.issuperset(map(type, arguments)):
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
            culprit = next((name for name, value in parts.items() if not self.can_pack(value)), "arguments")
            raise pickle.PicklingError(f"the job's {culprit} cannot be pickled: {cause}") from cause

    def can_pack(self, value: Any) -> bool:
        with suppress(Exception):
            return bool(self._pack(value))
        return False


class ResultPacker(Packer):
    """A worker's, whose pickles go to the process that its visitors came from."""

    def reducer_override(self, value: Any) -> Any:
        return (isinstance(value, type) and reduce_visitor(value)) or super().reducer_override(value)
