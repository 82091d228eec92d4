"""`Mix`, and following a batch's indices into the parts of a data set."""

import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from .. import _native
from .._backend import backend
from .._common.public import public
from .order import order_of, word

Holder = TypeVar("Holder")


@public
class Mix(backend.Dataset[Any]):
    """Samples of several data sets, in proportions that hold in every stretch of an epoch.

    A source's sample comes a second time only after all the others have come. Shuffle a mix with
    `ringfeed.DistributedSampler`, or with `shuffle=True` in ringfeed's loader. These keep both properties,
    and each of their epochs goes on in every source where the last one stopped.

    Args:
        datasets: The sources, which are any map-style data sets.
        weights: Each source's share of the samples. They need not add up to 1. The default is the sources'
            lengths.
        length: The samples in an epoch. The default is just enough to use all of every source that has a
            weight.
        seed: Decides which samples of a source come first.

    Example:
        >>> mix = ringfeed.Mix([range(1400), range(-100, 0)], weights=[0.7, 0.3], length=1000)
        >>> mix.counts, mix.passes
        ([700, 300], [0.5, 3.0])
        >>> sum(mix[index] < 0 for index in range(100))
        30
    """

    def __init__(
        self,
        datasets: Iterable[Any],
        weights: Iterable[float] | None = None,
        length: int | None = None,
        *,
        seed: int = 0,
    ) -> None:
        if not isinstance(datasets, list | tuple) and hasattr(datasets, "__getitem__"):
            raise TypeError(f"datasets should be a list of data sets, but got a {type(datasets).__name__}")
        if isinstance(weights, Mapping):
            raise TypeError("weights should be a list with a number for each data set, but got a dict")
        self.datasets = list(datasets)
        for number, dataset in enumerate(self.datasets):
            has_rows = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
            if not has_rows or backend.is_iterable(dataset) or isinstance(dataset, str):
                raise TypeError(
                    f"source {number} is a {type(dataset).__name__}, and a Mix needs map-style data sets"
                )
        if length is not None and not hasattr(length, "__index__"):
            raise TypeError(f"length should be an integer, but got {length!r}")
        if length is not None and not 0 <= operator.index(length) < 1 << 63:
            raise ValueError(f"length should be at least 1 and below 10^12, but got {length}")
        self._options = (None if weights is None else list(map(float, weights)), length, word("seed", seed))
        self._open()

    def _open(self) -> None:
        self._native = _native.Mixture(list(map(order_of, self.datasets)), *self._options)

    @property
    def counts(self) -> list[int]:
        """The number of samples that an epoch takes from each source."""
        return self._native.counts()

    @property
    def passes(self) -> list[float]:
        """How often an epoch passes through each source."""
        return self._native.passes()

    def locate(self, index: int) -> tuple[int, int]:
        """The number of the source that has the sample at `index`, and the sample's index there."""
        return self._native.locate(operator.index(index))

    def _own_order(self) -> _native.Order:
        return self._native.order()

    def __len__(self) -> int:
        return len(self._native)

    def __getitem__(self, index: Any) -> Any:
        source, row = self._native.locate(operator.index(index))
        return self.datasets[source][row]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_native": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._open()

    def __repr__(self) -> str:
        shares = (
            f"{count / len(self):.1%} from {passes:.3g} passes"
            for count, passes in zip(self.counts, self.passes, strict=True)
        )
        return f"<{type(self).__name__} of {len(self)} samples: {', '.join(shares)}>"


def is_plain_mix(dataset: Any) -> bool:
    """Whether `dataset` reads its samples as `Mix` does."""
    return getattr(type(dataset), "__getitem__", None) is _GETITEM and not hasattr(dataset, "__getitems__")


_GETITEM = Mix.__getitem__


def located_in_parts(
    numbers: list[int],
    rows: list[Any],
    locate: Callable[[int, list[Any]], tuple[list[Holder], list[Any]] | None],
) -> tuple[list[Holder], list[Any]] | None:
    """What holds each sample of a batch, and the sample's row there.

    Each sample has a row in the part with its number. `locate` answers for some rows of one part, with a
    holder for each or with one for all.
    """
    positions = dict[int, list[int]]()
    for position, number in enumerate(numbers):
        positions.setdefault(number, []).append(position)
    holders: list[Any] = [None] * len(rows)
    own_rows = list(rows)
    for number, group in positions.items():
        if (located := locate(number, [rows[position] for position in group])) is None:
            return None
        found = located[0] * (len(group) // len(located[0]))
        for position, holder, row in zip(group, found, located[1], strict=True):
            holders[position], own_rows[position] = holder, row
    return holders, own_rows
