"""`DataLoader`: its arguments and public methods."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeVar

from .._backend import backend
from .._common.cores import cores
from .._common.engine import EngineArgument, RemoteEngine, remote_engine
from .._common.proxy import unwrapped
from .._common.public import public
from .._datasets.batching import batching_of
from .._datasets.length_grouped import LengthGroupedSampler
from .._datasets.mix import Mix
from .._datasets.mix_samplers import check_reaches_all
from .._datasets.source import Source, own_sampler
from .._inspect.digest import digest
from .._inspect.ranks import rank_and_world
from .._inspect.samplers import Samplers
from .._native import MAX_WORKERS, automatic_workers
from .config import Seeds, contents_of
from .iterator import BatchIterator
from .migration import upgraded_pickle
from .options import OnError, OnMismatch, Options
from .state import LoaderParts, Pending, StateTracker
from .stats import LoaderStats

T_co = TypeVar("T_co", covariant=True)


def _check_remote(dataset: Any, workers: int | str) -> None:
    if backend.is_iterable(dataset):
        raise ValueError(
            'engine="ray" needs a map-style data set. Each worker of an iterable has a position of its own, '
            "so no other node could make its batches again; use local workers, or give the data set an index"
        )
    if not workers:
        raise ValueError(
            'engine="ray" needs num_workers, which is the number of workers on all nodes together'
        )


def _automatic_workers(engine: RemoteEngine | None) -> int:
    if not engine:
        return automatic_workers(cores())
    _, world = rank_and_world() or (0, 1)
    return min(max(1, engine._fitting() // world), MAX_WORKERS)


@public
class DataLoader(backend.Loader[T_co]):
    """`torch.utils.data.DataLoader` on shared memory, with workers that are replaced when they die.

    The arguments up to `in_order` are PyTorch's. Without torch, batches are NumPy arrays.

    Args:
        dataset: A map-style or an iterable data set.
        batch_size: The samples in a batch. None delivers them one by one.
        shuffle: Whether each epoch has a new random order.
        sampler: Gives the indices of an epoch, in place of `shuffle`.
        batch_sampler: Gives the list of indices for each batch.
        num_workers: The number of worker processes. With 0, this process reads the samples. "auto" starts
            with a number that suits this rank's share of the cores, and for a map-style data set adds and
            parks workers as the loop needs.
        collate_fn: Makes a batch of a list of samples.
        pin_memory: Whether to copy batches to pinned memory, for quicker copies to a GPU. "slots" pins
            the memory that the workers write to instead, which saves that copy. It needs CUDA.
        drop_last: Whether to leave out a last batch that is not full.
        timeout: The seconds that a worker may spend on one sample before it is replaced. 0 is no limit.
        worker_init_fn: Is called with the worker's number in each worker, and in each replacement.
        multiprocessing_context: "fork", "spawn", "forkserver", or a context of `multiprocessing`.
        generator: The generator from which the order and the workers' seeds are drawn.
        prefetch_factor: The batches that each worker prepares ahead. By default it is 2 at first, and grows
            when slow samples make the loop wait.
        persistent_workers: Whether the workers stay from one epoch to the next.
        pin_memory_device: Deprecated, as in PyTorch.
        in_order: False delivers each batch as soon as it is ready.
        snapshot_every_n_steps: The batches between two calls of an iterable's or a sampler's own
            `state_dict`. A resume replays the batches after the last call.
        on_error: "skip" passes over a sample that raises, crashes its worker or passes `timeout`, and warns.
        max_skipped: How many different samples may be skipped. The next one is an error.
        on_mismatch: What to do if an iterable or a sampler, run again after a kill or for a resume, differs
            from what was delivered. "skip" passes over as many batches anyway. "continue" goes on from where
            an iterable stands, which suits a live source. Both may repeat or lose samples.
        allow_duplicates: Whether an iterable may give every worker the same records.
        device: Where the batches' tensors are delivered, such as "cuda". They are pinned, and copied ahead on
            a stream of their own.
        engine: Where the workers run. "ray" or a `ringfeed.ray.Engine` puts those of a map-style data set on
            the nodes of a Ray cluster, and "auto" is then this rank's share of what fits there.

    Example:
        >>> loader = ringfeed.DataLoader(range(6), batch_size=2, num_workers=2)
        >>> next(iter(loader))
        tensor([0, 1])
        >>> resumed = ringfeed.DataLoader(range(6), batch_size=2, num_workers=2)
        >>> resumed.load_state_dict(loader.state_dict())
        >>> list(resumed)
        [tensor([2, 3]), tensor([4, 5])]
    """

    device: Any = None
    engine: Any = "local"
    _ringfeed_engine: RemoteEngine | None = None

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int | Literal["auto"] = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool | Literal["slots"] = False,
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
        snapshot_every_n_steps: int | None = 1,
        on_error: OnError = "raise",
        max_skipped: int = 100,
        on_mismatch: OnMismatch = "raise",
        allow_duplicates: bool = False,
        device: Any = None,
        engine: EngineArgument = "local",
    ) -> None:
        if isinstance(num_workers, str) and num_workers != "auto":
            raise ValueError(f'num_workers should be a number or "auto", but got {num_workers!r}')
        if isinstance(pin_memory, str) and pin_memory != "slots":
            raise ValueError(f'pin_memory should be True, False or "slots", but got {pin_memory!r}')
        if isinstance(sampler, LengthGroupedSampler) and batch_size is not None:
            raise ValueError("a LengthGroupedSampler gives whole batches, so pass it as batch_sampler")
        if remote := remote_engine(engine):
            _check_remote(dataset, num_workers)
            self._ringfeed_engine, self.engine = remote, engine
        options = Options(on_error, max_skipped, on_mismatch, allow_duplicates, snapshot_every_n_steps)
        own = (
            own_sampler(dataset, generator) if shuffle and sampler is None and batch_sampler is None else None
        )
        super().__init__(
            dataset,
            batch_size=batch_size,
            shuffle=None if own else shuffle,
            sampler=own or sampler,
            batch_sampler=batch_sampler,
            num_workers=_automatic_workers(remote) if isinstance(num_workers, str) else num_workers,
            collate_fn=collate_fn,
            pin_memory=pin_memory,  # type: ignore[arg-type]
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
        self._first_workers = self.num_workers
        # Many subclasses have a `device` of their own, which must not move their batches.
        self._ringfeed_device = device
        if device is not None:
            self.device = device
        # Lightning rebuilds a loader from the attributes that are named like its arguments.
        vars(self).update(
            vars(options), shuffle=shuffle, num_workers=num_workers, prefetch_factor=prefetch_factor
        )
        self._tracker = StateTracker()
        self._seed_override: Callable[[Seeds], Seeds] | None = None

    @property
    def num_workers(self) -> int:
        """The number of workers that an epoch starts with."""
        given = vars(self).get("num_workers", 0)
        return self._first_workers if given == "auto" else given

    @num_workers.setter
    def num_workers(self, count: int) -> None:
        vars(self)["num_workers"] = count

    @property
    def prefetch_factor(self) -> int | None:
        """The batches that each worker prepares ahead at first, or None if there are no workers."""
        given: int | None = vars(self).get("prefetch_factor")
        return 2 if given is None and self.num_workers else given

    @prefetch_factor.setter
    def prefetch_factor(self, factor: int | None) -> None:
        vars(self)["prefetch_factor"] = factor

    @property
    def _ringfeed_automatic(self) -> dict[str, Any]:
        """The arguments that leave a number to the loader. Accelerate passes this on too."""
        automatic = {"num_workers": "auto", "prefetch_factor": None}
        return {name: value for name, value in automatic.items() if vars(self).get(name, 0) == value}

    @property
    def _ringfeed_options(self) -> Options:
        """Accelerate passes this on to the loader that it builds."""
        return Options.of(self)

    def check_worker_number_rationality(self) -> None:
        """Gives PyTorch's warning of more workers than cores, unless the workers run on other machines."""
        if not self._ringfeed_engine:
            super().check_worker_number_rationality()

    def __iter__(self) -> BatchIterator:
        if not (self.persistent_workers and self.num_workers > 0):
            return self._get_iterator()
        # A subclass may have wrapped the iterator.
        iterator: Any = self._iterator
        if iterator is None:
            iterator = self._iterator = self._get_iterator()
        else:
            iterator._reset(self)
        return iterator  # type: ignore[no-any-return]

    def _get_iterator(self) -> BatchIterator:
        check_reaches_all(self.dataset, self._index_sampler)
        iterator = BatchIterator(self)
        self._tracker.newest_iterator = weakref.ref(iterator)
        return iterator

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the loader's progress, except for a state that was loaded and not yet resumed."""
        attributes = {
            name: value for name, value in vars(self).items() if name not in ("_tracker", "_seed_override")
        }
        pending = self._tracker.pending
        return attributes | {"_iterator": None, "_pending": pending and (pending.state, pending.random)}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        attributes = upgraded_pickle(attributes)
        pending = attributes.pop("_pending")
        vars(self).update(attributes, _tracker=StateTracker(), _seed_override=None)
        self._tracker.pending = pending and Pending(*pending)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was delivered. Asking for it starts no workers.

        Returns:
            A dict to save with the model. Each rank saves its own. With ringfeed's `DistributedSampler`,
            `ShardSampler` or `LengthGroupedSampler`, any one rank's serves all, at any world size and batch
            size.
        """
        return self._tracker.state(self._parts())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Makes the next iteration go on from a saved position.

        Args:
            state: What `state_dict` returned, in this release or an earlier one.

        Raises:
            ValueError: The state is from the middle of an epoch, and something has changed since: the
                data, the batch size, the world size, or the number of an iterable's workers.
        """
        self._tracker.load(state, self._parts())
        iterator = self._tracker.newest_iterator()
        if self._iterator is not None and iterator is not None:
            iterator._shutdown_workers()

    def stats(self) -> LoaderStats:
        """A `LoaderStats`: whether the data or the model is the bottleneck, and where time and memory go."""
        return self._tracker.recorder.stats(self._tracker.skipped)

    def _parts(self) -> LoaderParts:
        dataset = unwrapped(self.dataset)
        is_iterable = backend.is_iterable(dataset)
        batch_size = getattr(self.batch_sampler, "batch_size", None)
        contents = self._tracker.contents = self._tracker.contents or contents_of(self)
        sources, mixes = contents.instances(Source), contents.instances(Mix)
        batching = batching_of(self._index_sampler)
        shape = {
            "iterable": is_iterable,
            "len(dataset)": len(dataset) if not is_iterable and hasattr(dataset, "__len__") else None,
            "sampler": batching and batching.sampler._layout(),
            "batch_size": batch_size if isinstance(batch_size, int) and not batching else None,
            "num_workers": self.num_workers if is_iterable else None,
            "files": digest([source._native.content_digest() for source in sources]) if sources else None,
            "mixes": digest([mix._native.digest() for mix in mixes]) if mixes else None,
        }
        samplers = Samplers(self._index_sampler, self.generator)
        return LoaderParts(samplers, Samplers.of_dataset(self.dataset), contents, shape)
