"""A transform as a list of steps, each with what Rust can do in its place."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch

from .._inspect.contents import Contents
from .._inspect.libraries import VERSION_1, VERSION_2, exported
from .checks import is_trusted
from .lowering import Lowered, Unrecognised, inner_steps, is_unchanged, lower, name_of
from .watch import Watch

DISAGREES = "Rust and this version of its library disagreed on a test image"
# A data set may make a new transform for every sample.
_MOST_KEPT = 128
_OF_LIBRARIES = ("torchvision.transforms.", "timm.data.")


def is_librarys(kind: type) -> bool:
    is_lambda = kind in (exported(VERSION_1, "Lambda"), exported(VERSION_2, "Lambda"))
    return str(kind.__module__).startswith(_OF_LIBRARIES) and not is_lambda


class Entry:
    """One step of a `Program`."""

    def __init__(self, step: Any, watch: Watch) -> None:
        self.step = step
        self.described: Lowered | None = None
        """What Rust would do, before any check."""
        self.reason = DISAGREES
        """Why `lowered` is None, if it is."""
        try:
            self.described = lower(step, watch)
        except Unrecognised as error:
            self.reason = str(error)

    @cached_property
    def lowered(self) -> Lowered | None:
        return self.described if self.described and is_trusted(self.step, self.described) else None

    @cached_property
    def takes_lazy_images(self) -> bool:
        """Whether the step is a library's or calls a library's steps. Any other gets real pixels."""
        step = self.step
        fill = getattr(step, "_fill", None)
        if isinstance(fill, dict) and exported("PIL.Image", "Image") in fill:
            return False
        return is_librarys(type(step)) or any(map(is_librarys, Contents({"step": step}).types()))


class Program:
    """The steps of a transform, with each `Compose` opened."""

    def __init__(self, transform: Any, watch: Watch) -> None:
        self.transform, self.watch = transform, watch
        watch.result_of(torch.get_default_dtype)
        self.entries = [Entry(step, watch) for step in self._opened(transform)]

    def _opened(self, step: Any) -> Iterator[Any]:
        if name_of(type(step)) == "Compose" and is_unchanged(step):
            self.watch.settings_of(step)
            try:
                steps = inner_steps(step, self.watch)
            except Unrecognised:
                yield step
                return
            for inner in steps:
                yield from self._opened(inner)
        else:
            yield step


def program_of(transform: Any, programs: dict[int, Program]) -> Program:
    """The program of a transform as it is now. `programs` keeps the latest, by their transforms' ids."""
    program = programs.get(id(transform))
    if program is None or program.watch.has_changed():
        if len(programs) >= _MOST_KEPT:
            programs.pop(next(iter(programs)), None)
        program = programs[id(transform)] = Program(transform, Watch())
    return program
