"""`ringfeed.DataLoader`."""

import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, Literal, TypeVar

from ._backend import backend
from ._iterator import BatchIterator
from ._ledger import Ledger, State
from ._native import cores
from ._order import Samplers
from ._recipe import Seeds
from ._source import own_sampler
from ._stats import LoaderStats

T_co = TypeVar("T_co", covariant=True)


def _auto_workers() -> int:
    """One core is left to the trainer, unless there are only two."""
    return cores() if cores() <= 2 else min(cores() - 1, 16)


class DataLoader(backend.Loader[T_co]):
    """`torch.utils.data.DataLoader` on shared-memory rings, with workers that are replaced when they die.

    The arguments are PyTorch's, and these:

    - `num_workers="auto"` takes a number that suits this rank's share of the cores.
    - `on_error="skip"` replaces a sample that raises, crashes or passes `timeout` with another of its
      batch, and warns. After `max_skipped` different samples, the next is an error.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int | Literal["auto"] = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: Any = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        on_error: Literal["raise", "skip"] = "raise",
        max_skipped: int = 100,
    ) -> None:
        if isinstance(num_workers, str) and num_workers != "auto":
            raise ValueError(f'num_workers should be a number or "auto", but got {num_workers!r}')
        if on_error not in ("raise", "skip"):
            raise ValueError(f'on_error should be "raise" or "skip", but got {on_error!r}')
        if max_skipped is None or max_skipped < 0:
            raise ValueError(f"max_skipped should be a non-negative number, but got {max_skipped!r}")
        own = (
            own_sampler(dataset, generator) if shuffle and sampler is None and batch_sampler is None else None
        )
        super().__init__(
            dataset,
            batch_size=batch_size,
            shuffle=None if own else shuffle,
            sampler=own or sampler,
            batch_sampler=batch_sampler,
            num_workers=_auto_workers() if isinstance(num_workers, str) else num_workers,
            collate_fn=collate_fn,
            pin_memory=pin_memory,
            drop_last=drop_last,
            timeout=timeout,
            worker_init_fn=worker_init_fn,
            multiprocessing_context=multiprocessing_context,
            generator=generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        # Lightning rebuilds a loader from the attributes that are named like its arguments.
        self.shuffle, self.on_error, self.max_skipped = shuffle, on_error, max_skipped
        self._ledger = Ledger()
        self._anchor: Callable[[Seeds], Seeds] | None = None

    def __iter__(self) -> BatchIterator:
        if not (self.persistent_workers and self.num_workers > 0):
            return self._get_iterator()
        if isinstance(self._iterator, BatchIterator) and self._iterator.is_usable():
            self._iterator._reset(self)
        else:
            self._iterator = self._get_iterator()
        return self._iterator

    def _get_iterator(self) -> BatchIterator:
        return BatchIterator(self)

    def __getstate__(self) -> dict[str, Any]:
        ledger = Ledger()
        ledger.pending = self._ledger.pending
        return vars(self) | {"_iterator": None, "_ledger": ledger, "_anchor": None}

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was delivered. It draws nothing and starts no workers."""
        return self._ledger.state(Samplers(self._index_sampler, self.generator), self._shape())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Makes the next iteration go on from `state`."""
        last_batch, caller = None, sys._getframe(1)
        # Lightning never asks past an epoch's last batch, and takes what follows for the next epoch.
        if caller.f_globals.get("__name__", "").endswith(".utilities.combined_loader"):
            with suppress(AttributeError, KeyError, TypeError, ValueError):
                combined = caller.f_locals["self"]
                last_batch = combined.limits[combined.flattened.index(self)]
        self._ledger.load(state, Samplers(self._index_sampler, self.generator), self._shape(), last_batch)
        if isinstance(self._iterator, BatchIterator):
            self._iterator._shutdown_workers()

    def stats(self) -> LoaderStats:
        """Says whether the data or the model is the bottleneck, and where time and memory go."""
        return self._ledger.meter.stats(self._ledger.skipped)

    def _shape(self) -> State:
        """What a position in an epoch depends on."""
        is_iterable = backend.is_iterable(self.dataset)
        batch_size = getattr(self.batch_sampler, "batch_size", None)
        return {
            "iterable": is_iterable,
            "len(dataset)": len(self.dataset)
            if not is_iterable and hasattr(self.dataset, "__len__")
            else None,
            "batch_size": batch_size if isinstance(batch_size, int) else None,
            "num_workers": self.num_workers if is_iterable else None,
        }
