"""Makes a pipeline's routine of a function or a class."""

import inspect
import json
import pkgutil
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import numpy as np

from .._common.skipping import is_samples_fault
from .attributes import Attributes

Fields = dict[str, Any]
# Each item with whether it is a batch.
Emitted = list[tuple[bool, Fields]]


class Adapter:
    """A user's function or class, with the methods that `routine.rs` calls."""

    # What the last call asks of its turn. After an error, "ended" means that it cannot be skipped.
    state: Literal["done", "holding", "ended"] = "done"

    def __init__(self, kind: str, parameters: str, is_source: bool, folder: Path) -> None:
        """Raises an error whose arguments are the key at fault, or None, and the problem."""
        if str(folder) not in sys.path:
            sys.path.insert(0, str(folder))
        try:
            self._callable = pkgutil.resolve_name(kind)
        except (Exception, SystemExit) as error:
            raise ValueError("type", f"cannot import `{kind}`: {error!r}") from None
        if not callable(self._callable):
            raise ValueError("type", f"`{kind}` is not a function or a class")
        self._parameters, self._is_source = json.loads(parameters), is_source
        self._is_class, self._takes_start = isinstance(self._callable, type), False
        self._instance: Any = None
        self._attributes: Attributes | None = None
        # A source's items, and the number of the next.
        self._stream: Iterator[Any] | None = None
        self._position = 0
        if self._is_class and not callable(getattr(self._callable, "step", None)):
            raise ValueError("type", f"the class `{kind}` has no method `step`")
        try:
            signature = inspect.signature(self._callable)
        except ValueError:
            return
        self._check(signature)

    def _check(self, signature: inspect.Signature) -> None:
        item = [] if self._is_class or self._is_source else [None]
        for name, value in self._parameters.items():
            try:
                signature.bind_partial(**{name: value})
            except TypeError:
                raise ValueError(name, f"there is no parameter `{name}`") from None
        self._takes_start = self._is_source and "start" in signature.parameters
        try:
            signature.bind(*item, **self._parameters | ({"start": 0} if self._takes_start else {}))
        except TypeError as error:
            raise ValueError(None, f"it cannot be called{' with an item' * len(item)}: {error}") from None

    def _hook(self, name: str, *arguments: Any) -> Any:
        return method(*arguments) if (method := getattr(self._instance, name, None)) else None

    def set_up(self, saved: bytes) -> tuple[bool, bool]:
        """Returns whether it is a source that has to be replayed, and whether it has attributes to save."""
        if torch := sys.modules.get("torch"):
            # More threads would hang, if the module had used torch's OpenMP pool before the fork.
            torch.set_num_threads(1)
        self._begin(0)
        if self._is_class and not self._is_source:
            self._attributes = Attributes(self._instance)
            self._attributes.restore(saved)
        return self._is_source and not self._takes_start, self._attributes is not None

    def save(self) -> bytes:
        return self._attributes.save() if self._attributes else b""

    def _begin(self, number: int) -> None:
        start = {"start": self._parameters.get("start", 0) + number} if self._takes_start else {}
        self._position, self._stream = number, None
        if self._is_class:
            self._hook("clean_up")
            self._instance = self._callable(**self._parameters | start)
            self._hook("set_up")
        elif self._is_source:
            self._stream = iter(self._callable(**self._parameters | start))

    def _call(self, *item: Fields) -> Any:
        if not self._is_class:
            return self._callable(*item, **self._parameters) if self._stream is None else next(self._stream)
        self._hook("before_step", *item)
        result = self._instance.step(*item)
        # A generator's code has to run before the hook does.
        result = list(result) if isinstance(result, Iterator) else result
        self._hook("after_step")
        return result

    def step(self, item: Fields | None, is_batch: bool, number: int) -> Emitted:
        self.state = "done"
        try:
            return self._step(item, is_batch, number)
        except BaseException as error:
            if not is_samples_fault(error):
                self.state = "ended"
            raise

    def _step(self, item: Fields | None, is_batch: bool, number: int) -> Emitted:
        if item is not None:
            emitted = _emitted(self._call(item), is_batch)
            self.state = "holding" if getattr(self._instance, "holding", False) else "done"
            return emitted
        if self._takes_start and self._position != number:
            self._begin(number)
        self._position += 1
        try:
            result = self._call()
        except StopIteration:
            self.state = "ended"
            return []
        except Exception:
            # A generator that has raised is finished. Only with `start` can it go on after the bad item.
            if inspect.isgenerator(self._stream):
                self.state, self._position = "done" if self._takes_start else "ended", -1
            raise
        return _emitted(result, False)

    def flush(self, item: None, is_batch: bool, number: int) -> Emitted:
        self.state = "done"
        return _emitted(self._hook("flush"), False)

    def set(self, name: str, value: str) -> bool:
        if not hasattr(self._instance, "set"):
            return False
        (self._attributes or self._instance).set(name, json.loads(value))
        self._parameters[name] = json.loads(value)
        return True

    def clean_up(self) -> None:
        self._hook("clean_up")
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()


def _emitted(result: Any, is_batch: bool) -> Emitted:
    if result is None or isinstance(result, Mapping):
        return [] if result is None else [(is_batch, _fields(result))]
    is_many = isinstance(result, Iterable) and not isinstance(result, str | bytes | np.ndarray)
    return [(False, _fields(row)) for row in (result if is_many else [result])]


def _fields(item: Any) -> Fields:
    if not isinstance(item, Mapping):
        raise TypeError(f"a routine gives a dict, several dicts or None, and not a {type(item).__name__}")
    return {str(name): _value(name, value) for name, value in item.items()}


def _value(name: Any, value: Any) -> Any:
    if isinstance(value, str | bytes):
        return value
    if isinstance(value, list | tuple) and not all(
        isinstance(entry, int | float | np.number) for entry in value
    ):
        return [_value(name, entry) for entry in value]
    array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    if array.dtype.kind in "US":
        return array.tolist()
    if array.dtype.kind not in "biuf":
        raise TypeError(f"`{name}` is a {type(value).__name__}; a field holds numbers, text, bytes or a list")
    return array.astype(np.uint8 if array.dtype.kind == "b" else array.dtype.newbyteorder("="), copy=False)
