"""An exception on its way from a worker to the trainer, and the wording of a worker's death."""

import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from .._native import DeathReport
from .pickling import Arrays, dumps, loads
from .skipping import is_samples_fault, lacks_file

Pickled = tuple[bytes, Arrays]
ExceptionParts = tuple[str, Pickled | None, list[Pickled | None], Pickled | None]

node = ""
"""The name of the node of a cluster on which this process works for another."""


def name_of(index: Any) -> str:
    """A sample's name, such as `sample 237`. The index is a Python, NumPy or torch integer, or anything."""
    with suppress(TypeError, AttributeError, RuntimeError):
        index = index.__index__()
    return f"sample {index!r}"


def name_of_batch(number: int, indices: list[Any], samples: Any = None) -> str:
    """Names a batch. Given the `samples` that could not be collated, it also names one that does not fit."""
    shown = ", ".join(name_of(index).removeprefix("sample ") for index in indices[:8])
    shown += ", ..." if len(indices) > 8 else ""
    if type(samples) is list and len(samples) == len(indices):
        with suppress(Exception):
            shapes = list(map(_shapes, samples))
            entry = next(entry for entry, own in enumerate(shapes) if own != shapes[0])
            shown += f"; entry {entry} is {name_of(indices[entry])}, whose shape is not that of entry 0"
    return f"batch {number} (samples {shown})"


def _shapes(value: Any) -> Any:
    """The containers of a sample, with the shape of each array in its place."""
    if isinstance(value, Mapping):
        return {key: _shapes(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_shapes, value))
    return tuple(getattr(value, "shape", ()))


class _Text(str):
    """Keeps a KeyError, which shows its argument's `repr`, readable."""

    __repr__ = str.__str__


@dataclass
class Failure:
    """What user code raised, and where. It can always be pickled."""

    place: str
    error: Exception
    stack: str = ""
    """The traceback, once the failure has come from a worker."""
    message: str = ""
    is_final: bool = False
    """Whether the error must not be passed over, by skipping or by asking for the next batch."""
    remark: str = ""
    node: str = field(default_factory=lambda: node)
    lacks_file: bool = False

    def __post_init__(self) -> None:
        self.lacks_file = self.lacks_file or (bool(self.node) and lacks_file(self.error))
        self.message = self.message or _message(self.error)
        self.is_final = self.is_final or not is_samples_fault(self.error)

    def final(self, remark: str = "") -> "Failure":
        return replace(self, is_final=True, remark=remark)

    @property
    def _where(self) -> str:
        return f"{self.place} on node {self.node}" if self.node else self.place

    def __str__(self) -> str:
        return f"{self._where} raised {type(self.error).__name__}: {self.message}"

    def __reduce__(self) -> tuple[Any, ...]:
        stack = "".join(traceback.format_exception(self.error))
        parts = take_apart(self.error, dumps)
        details = self.message, self.is_final, self.remark, self.node, self.lacks_file
        return _unpickle_failure, (self.place, parts, stack, *details)

    def exception(self, remark: str = "") -> Exception:
        """The exception, of its own type, saying where it was raised."""
        error, remark, place = self.error, remark or self.remark, self._where
        if isinstance(error, StopIteration):
            # It would end the trainer's loop as if the data had run out.
            error = RuntimeError()
            error.__cause__ = self.error
        details = "".join(
            f"\n\n{part}" for part in (remark, self.stack and f"In the worker:\n{self.stack}") if part
        )
        text = _Text(f"{place}: {self.message or type(self.error).__name__}{details}")
        with suppress(AttributeError):
            if isinstance(error, OSError) and error.strerror:
                error.strerror = f"{place}: {error.strerror.removeprefix(f'{place}: ')}"
            elif isinstance(error, UnicodeDecodeError | UnicodeEncodeError):
                error.reason = f"{error.reason.removesuffix(f' in {place}')} in {place}"
            elif isinstance(error, ImportError | SyntaxError):
                error.msg = "".join(text)
            else:
                arguments, error.args = error.args, (text,)
                if _message(error) != text:
                    error.args = arguments
        if text not in _message(error):
            error.add_note(f"Raised on {place}{details}")
        return error


def _message(error: BaseException) -> str:
    with suppress(Exception):
        return str(error)
    return ""


def take_apart(error: BaseException, dumps: Callable[[Any], Pickled]) -> ExceptionParts:
    """Pickles whatever can be pickled of an exception, for `put_together`."""

    def pickled(value: Any) -> Pickled | None:
        with suppress(Exception):
            return dumps(value)
        return None

    kinds = [pickled(kind) for kind in type(error).__mro__ if issubclass(kind, BaseException)]
    return _message(error), pickled(error), kinds, pickled(vars(error))


def _unpickled(pickled: Pickled | None) -> Any:
    with suppress(Exception):
        return pickled and loads(*pickled)
    return None


def put_together(parts: ExceptionParts) -> Any:
    """The exception, of its own type or else of the nearest that this process has."""
    message, whole, kinds, fields = parts
    error = _unpickled(whole)
    # An exception whose constructor takes other arguments than its `args` does not survive pickling.
    for kind in map(_unpickled, kinds if error is None else ()):
        with suppress(Exception):
            error = kind.__new__(kind, message)
            error.args = (message,)
            vars(error).update(_unpickled(fields) or {})
            str(error)
            break
    return error


def _unpickle_failure(place: str, parts: ExceptionParts, *details: Any) -> Failure:
    return Failure(place, put_together(parts), *details)


def describe_death(death: DeathReport, place: str, timeout: float) -> str:
    """The sentence that says how a worker died on `place`."""
    message = death.story.replace("{place}", f" on {place}")
    return f"DataLoader timed out after {timeout} seconds: {message}" if death.is_timeout else message


def death_error(death: DeathReport, message: str) -> RuntimeError:
    """An error with `message` and the dead worker's Python stack."""
    return RuntimeError(message + (f"\n\nIn the worker:\n{death.stack}" if death.stack else ""))
