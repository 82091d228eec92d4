"""A chunk of `Pool.map`: several calls that travel as one job, and succeed or fail one by one."""

from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import Any

from .._common.pickling import Arrays, loads

Outcome = tuple[bool, Any]
"""Whether a call failed, and its exception or its result."""


@dataclass
class ForEach:
    """The function of a chunk's job, whose one argument is the list of each call's arguments."""

    function: Callable[..., Any]
    is_abandoned: bool = False
    """Whether the caller of `map` has stopped taking results."""

    def __reduce__(self) -> tuple[Any, ...]:
        return ForEach, (self.function,)

    def __call__(self, calls: list[tuple[Any, ...]]) -> list[Outcome]:
        """Makes the calls in a thread. A process makes them one by one, and saves each result."""
        return [outcome_of(self.function, arguments, {}) for arguments in calls]


@dataclass
class Chunk:
    """How far the processes have got with a chunk of `length` calls."""

    for_each: ForEach
    length: int
    outcomes: list[Outcome] = field(default_factory=list)
    deaths: list[str] = field(default_factory=list)
    """The deaths that the first call without an outcome has caused so far."""


@dataclass
class Rest:
    """Unpickles as the chunk that was pickled to `data` and `arrays`, without the calls before `start`."""

    data: bytes
    arrays: Arrays
    start: int

    def __reduce__(self) -> tuple[Any, ...]:
        return _rest, (self.data, self.arrays, self.start)


def _rest(data: bytes, arrays: Arrays, start: int) -> tuple[Any, ...]:
    for_each, (calls,), keywords = loads(data, arrays)
    return for_each, (calls[start:],), keywords


def outcome_of(function: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Outcome:
    try:
        return False, function(*arguments, **keywords)
    except BaseException as error:
        return True, error


def results_of(for_each: ForEach, chunks: Iterator[list[Outcome]]) -> Iterator[Any]:
    """Yields the results up to the first failure, raises that, and cancels the unstarted chunks."""
    try:
        for chunk in chunks:
            for has_failed, value in chunk:
                if has_failed:
                    raise value
                yield value
    finally:
        for_each.is_abandoned = True
        if isinstance(chunks, Generator):
            chunks.close()
