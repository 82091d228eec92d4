"""`compile`, and the data set that it gives."""

import copy
import operator
import reprlib
from collections.abc import Iterator
from functools import partial, update_wrapper
from itertools import count
from types import MethodType
from typing import Any, TypeVar

from .._backend import backend
from .._common.proxy import Proxy
from .._common.public import public
from .hooks import read_compiled

T = TypeVar("T")

_END = object()


def _call_method(method: Any, /, *arguments: Any, **options: Any) -> Any:
    """Calls a data set's method. If that gives another of its class, as `select` does, it is compiled."""
    result = method(*arguments, **options)
    return compile(result) if type(result) is type(method.__self__) else result


class CompiledDataset(Proxy):
    """A map-style data set whose images Rust decodes and transforms."""

    __slots__ = ("_programs",)
    _programs: dict[int, Any]

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset)
        object.__setattr__(self, "_programs", {})

    def __init_subclass__(cls) -> None:
        raise TypeError(
            "a compiled data set's class has no subclasses; wrap the data set first, and compile that"
        )

    def __getitem__(self, index: Any) -> Any:
        return read_compiled(self._programs, operator.getitem, self._wrapped, index)

    def __getattr__(self, name: str) -> Any:
        value = super().__getattr__(name)
        if name == "__getitems__" and value:
            return partial(read_compiled, self._programs, value)
        is_method = isinstance(value, MethodType) and value.__self__ is self._wrapped
        return update_wrapper(partial(_call_method, value), value) if is_method else value

    def __len__(self) -> int:
        return len(self._wrapped)

    def __bool__(self) -> bool:
        return bool(self._wrapped)

    def __iter__(self) -> Iterator[Any]:
        if hasattr(type(self._wrapped), "__iter__"):
            samples = iter(self._wrapped)
            while (sample := read_compiled(self._programs, next, samples, _END)) is not _END:
                yield sample
            return
        for index in count():
            try:
                sample = self[index]
            except IndexError:
                return
            yield sample

    def __add__(self, other: Any) -> Any:
        return compile(self._wrapped + other)

    def __copy__(self) -> Any:
        return compile(copy.copy(self._wrapped))

    def __reduce__(self) -> tuple[Any, ...]:
        return compile, (self._wrapped,)

    def __repr__(self) -> str:
        return f"ringfeed.compile({self._wrapped!r})"


def check_is_dataset(given: Any, function: str) -> None:
    if isinstance(given, backend.Loader):
        raise TypeError(f"{function} takes a data set, and not the loader that reads it")
    is_readable = hasattr(given, "__getitem__") or hasattr(given, "__iter__")
    if not is_readable or isinstance(given, str | type):
        raise TypeError(f"{function} takes a data set, but got {reprlib.repr(given)}")


@public
def compile(dataset: T) -> T:
    """Makes Rust decode and transform the images of a data set that was written for Pillow and torchvision.

    The samples keep their structure, dtypes, labels and random choices, and their pixels differ only by
    rounding. Whatever Rust does not recognise runs as before. `explain` says which steps those are.

    Args:
        dataset: A map-style data set, which is left unchanged. An iterable one is given back as it is.

    Returns:
        A view of `dataset`. It has the same attributes, so a new `transform` can be set on either.

    Example:
        >>> from torchvision import datasets, transforms
        >>> recipe = transforms.Compose([transforms.RandomResizedCrop(24), transforms.ToTensor()])
        >>> photos = ringfeed.compile(datasets.FakeData(8, transform=recipe))
        >>> photos[0][0].shape
        torch.Size([3, 24, 24])
    """
    check_is_dataset(dataset, "compile")
    if (
        type(dataset) is CompiledDataset
        or backend.is_iterable(dataset)
        or not hasattr(dataset, "__getitem__")
    ):
        return dataset
    return CompiledDataset(dataset)  # type: ignore[return-value]
