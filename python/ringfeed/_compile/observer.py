"""Times each step of a sample for `explain`. Rust then fuses no step with the next."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, TypeVar

from .._native import Picture

T = TypeVar("T")

NOT_COMPILED = "the data set is not compiled"
_DECODING = "decoding"


@dataclass
class Tally:
    name: str
    seconds: float = 0.0
    reasons: Counter[str | None] = field(default_factory=Counter)
    """How often the step ran in Python for each reason. None stands for Rust."""


def _settled(picture: Picture) -> Picture:
    from .lazy_image import settled

    return settled(picture)


def _settle(value: Any) -> bool:
    """Does what is recorded for a lazy image, or for one in a sample. Returns whether there is one."""
    from .lazy_image import LazyImage

    if isinstance(value, tuple | list | dict):
        return any(list(map(_settle, value.values() if isinstance(value, dict) else value)))
    if type(value) is LazyImage:
        value.picture = _settled(value.picture)
    return type(value) is LazyImage


class Observer:
    def __init__(self, *, uses_rust: bool) -> None:
        self.uses_rust = uses_rust
        self.tallies: dict[object, Tally] = {}
        self._counted = 0.0
        """The seconds in all tallies. A step's own time leaves out that of the steps inside it."""

    def timed(self, step: Any, call: Callable[[], T]) -> tuple[T, Tally]:
        """Adds the time of `call` to the tally of a step, or of a name."""
        name = step if isinstance(step, str) else getattr(step, "__name__", type(step).__name__)
        # A program may make its steps anew for each sample.
        tally = self.tallies.setdefault((name, getattr(step, "__code__", None)), Tally(name))
        counted, started = self._counted, perf_counter()
        result = call()
        seconds = perf_counter() - started - (self._counted - counted)
        tally.seconds, self._counted = tally.seconds + seconds, self._counted + seconds
        return result, tally

    def decoded(self, plain: Callable[[], Any], hooked: Callable[[], Any]) -> Any:
        """Counts the call that gets an image from its file."""
        from .lazy_image import put_off_picture

        image, tally = self.timed(_DECODING, hooked if self.uses_rust else plain)
        is_rusts = self.timed(_DECODING, lambda: _settle(image))[0] or put_off_picture(image)
        reason = "Rust leaves this kind of file to Pillow" if self.uses_rust else NOT_COMPILED
        tally.reasons[None if is_rusts else reason] += 1
        return image

    def in_rust(self, step: Any, picture: Picture) -> Picture:
        """Counts the step that has just been recorded in `picture`."""
        picture, tally = self.timed(step, lambda: _settled(picture))
        tally.reasons[None] += 1
        return picture

    def in_python(self, step: Any, call: Callable[[], Any], reason: str | None, *, is_librarys: bool) -> Any:
        """Counts a step's own code. If a library's step leaves an image lazy, Rust does its work."""
        value, tally = self.timed(step, call)
        is_lazy = self.timed(step, lambda: _settle(value))[0]
        tally.reasons[None if is_lazy and is_librarys else reason] += 1
        return value

    def settled(self, picture: Picture) -> Picture:
        """Decodes a file that went straight to a step."""
        if picture.file() is None:
            return picture
        picture, tally = self.timed(_DECODING, lambda: _settled(picture))
        tally.reasons[None] += 1
        return picture
