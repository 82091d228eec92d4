"""`compile`, and the data set that it gives."""

import copy
import operator
from collections.abc import Iterator
from functools import partial
from itertools import count
from typing import Any, TypeVar

from .._backend import backend
from .._common.proxy import Proxy
from .._common.public import public
from .hooks import read_compiled

T = TypeVar("T")


class CompiledDataset(Proxy):
    """A map-style data set whose images Rust decodes and transforms."""

    __slots__ = ()

    def __getitem__(self, index: Any) -> Any:
        return read_compiled(operator.getitem, self._wrapped, index)

    def __getattr__(self, name: str) -> Any:
        value = super().__getattr__(name)
        return partial(read_compiled, value) if name == "__getitems__" and value else value

    def __len__(self) -> int:
        return len(self._wrapped)

    def __iter__(self) -> Iterator[Any]:
        if hasattr(type(self._wrapped), "__iter__"):
            yield from self._wrapped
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


@public
def compile(dataset: T) -> T:
    """Makes Rust decode and transform the images of a data set that was written for Pillow and torchvision.

    The samples keep their structure, dtypes, labels and random choices, and their pixels differ only by
    rounding. Whatever Rust does not recognise runs as before. `explain` says which steps those are.

    Args:
        dataset: A map-style data set, which is left unchanged. An iterable one is given back as it is.

    Returns:
        A view of `dataset`. The two share their attributes, so a new `transform` can be set on either.

    Example:
        >>> from torchvision import datasets, transforms
        >>> recipe = transforms.Compose([transforms.RandomResizedCrop(24), transforms.ToTensor()])
        >>> photos = ringfeed.compile(datasets.FakeData(8, transform=recipe))
        >>> photos[0][0].shape
        torch.Size([3, 24, 24])
    """
    if (
        type(dataset) is CompiledDataset
        or backend.is_iterable(dataset)
        or not hasattr(dataset, "__getitem__")
    ):
        return dataset
    return CompiledDataset(dataset)  # type: ignore[return-value]
