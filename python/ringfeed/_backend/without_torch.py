"""Stands in for torch where it is not installed. Batches are then NumPy arrays."""

import copy
import multiprocessing
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from collections.abc import Iterator as IteratorOf
from dataclasses import dataclass
from itertools import islice
from typing import Any, Generic, NoReturn, TypeVar
from warnings import warn

import numpy as np

T_co = TypeVar("T_co", covariant=True)

Iterator = object
TENSOR: type | None = None
wrap: Callable[[Any], Any] | None = None
GENERATORS: dict[str, Any] = {}
GENERATOR_TYPES: tuple[type, ...] = ()
new_generator: Callable[[], Any] = np.random.RandomState


class Dataset(Generic[T_co]):
    """Stands for torch's base class of data sets."""


class DistributedSampler(Generic[T_co]):
    """Stands for torch's class, by which frameworks know a sampler that splits the data."""


_handlers: dict[type, Callable[[Any], Any]] = {}
add_collate = _handlers.__setitem__


def default_collate(samples: Sequence[Any]) -> Any:
    """Gives the structure that torch's function of this name does."""
    first = samples[0]
    if type(first) in _handlers:
        return _handlers[type(first)](samples)
    if isinstance(first, str | bytes):
        return samples
    if isinstance(first, np.ndarray):
        return np.stack(samples)
    if isinstance(first, np.generic | int | float):
        return np.array(samples)
    if isinstance(first, Mapping):
        return {key: default_collate([sample[key] for sample in samples]) for key in first}
    if not isinstance(first, Sequence):
        raise TypeError(f"cannot collate a {type(first).__name__}; pass a collate_fn")
    if any(len(sample) != len(first) for sample in samples):
        raise RuntimeError("the samples of a batch must have equal lengths; pass a collate_fn to pad them")
    columns = [default_collate(column) for column in zip(*samples, strict=True)]
    return type(first)(*columns) if hasattr(first, "_fields") else columns


def default_convert(sample: Any) -> Any:
    return sample


as_tensor = default_convert


@dataclass
class _Indices:
    """Stands for torch's `SequentialSampler` and `RandomSampler`."""

    dataset: Any
    shuffle: bool
    generator: np.random.Generator | None

    def __iter__(self) -> IteratorOf[int]:
        if self.shuffle:
            yield from np.random.default_rng(draw_seed(self.generator)).permutation(len(self)).tolist()
        else:
            yield from range(len(self))

    def __len__(self) -> int:
        return len(self.dataset)


@dataclass
class _Batches:
    """Stands for torch's `BatchSampler`."""

    sampler: Any
    batch_size: int
    drop_last: bool

    def __iter__(self) -> IteratorOf[list[Any]]:
        indices = iter(self.sampler)
        while len(batch := list(islice(indices, self.batch_size))) >= self._least():
            yield batch

    def __len__(self) -> int:
        return (len(self.sampler) + self.batch_size - self._least()) // self.batch_size

    def _least(self) -> int:
        return self.batch_size if self.drop_last else 1


class Loader(Generic[T_co]):
    """Checks and keeps the arguments, as torch's loader does."""

    def __init__(self, dataset: Any, **options: Any) -> None:
        _check(is_iterable(dataset), **options)
        vars(self).update(options)
        self.dataset, self._iterator = dataset, None
        size, batches = options["batch_size"], options["batch_sampler"]
        self.sampler: Iterable[Any] | None = options["sampler"]
        if self.sampler is None:
            self.sampler = _Indices(dataset, bool(options["shuffle"]), options["generator"])
        if batches is not None:
            self.batch_size = None
        elif size is not None:
            batches = _Batches(self.sampler, size, options["drop_last"])
        self.batch_sampler = batches
        self.collate_fn = options["collate_fn"] or (default_convert if batches is None else default_collate)
        if isinstance(method := options["multiprocessing_context"], str):
            self.multiprocessing_context = multiprocessing.get_context(method)

    @property
    def _index_sampler(self) -> Any:
        return self.sampler if self.batch_sampler is None else self.batch_sampler

    def __len__(self) -> int:
        return len(self._index_sampler)


def _check(is_stream: bool, **options: Any) -> None:
    given = {name for name, value in options.items() if value is not None and value is not False}
    size, workers = options["batch_size"], options["num_workers"]
    if any((options[name] or 0) < 0 for name in ("num_workers", "timeout", "prefetch_factor")):
        raise ValueError("num_workers, timeout and prefetch_factor should be non-negative")
    if size is not None and (type(size) is not int or size < 1):
        raise ValueError("batch_size should be a positive integer or None")
    if not workers and given & {"prefetch_factor", "persistent_workers", "multiprocessing_context"}:
        raise ValueError(
            "prefetch_factor, persistent_workers and multiprocessing_context need num_workers > 0"
        )
    if is_stream and given & {"shuffle", "sampler", "batch_sampler"}:
        raise ValueError("an iterable data set takes no shuffle, sampler or batch_sampler")
    if given >= {"sampler", "shuffle"}:
        raise ValueError("sampler is mutually exclusive with shuffle")
    if "batch_sampler" in given and (size != 1 or given & {"shuffle", "sampler", "drop_last"}):
        raise ValueError(
            "batch_sampler is mutually exclusive with batch_size, shuffle, sampler and drop_last"
        )
    if size is None and "drop_last" in given:
        raise ValueError("batch_size=None is mutually exclusive with drop_last")
    if "generator" in given and not isinstance(options["generator"], np.random.Generator):
        raise ValueError("without torch, generator must be a numpy.random.Generator")


@dataclass(frozen=True)
class WorkerInfo:
    """What `get_worker_info` returns in a worker."""

    id: int
    num_workers: int
    seed: int
    dataset: Any


_worker_info: WorkerInfo | None = None


def worker_info() -> WorkerInfo | None:
    return _worker_info


def enter_worker(worker_id: int, workers: int, base_seed: int, dataset: Any) -> None:
    global _worker_info
    random.seed(base_seed + worker_id)
    np.random.seed(np.random.SeedSequence([base_seed, worker_id]).generate_state(4))
    _worker_info = WorkerInfo(worker_id, workers, base_seed + worker_id, dataset)


def is_iterable(dataset: Any) -> bool:
    return hasattr(dataset, "__iter__") and not hasattr(dataset, "__getitem__")


def fetches_batches(dataset: Any) -> bool:
    return bool(getattr(dataset, "__getitems__", None))


def subset_of(dataset: Any) -> tuple[Any, Any] | None:
    return None


def parts_of(dataset: Any) -> list[Any] | None:
    return None


def draw_seeds(count: int, generator: Any = None) -> list[int]:
    return list(map(int, (generator or np.random).randint(2**62, size=count)))


def set_random_state(state: Any) -> None:
    pass


def draw_seed(generator: Any) -> int:
    if isinstance(generator, np.random.Generator):
        return int(generator.integers(2**62))
    return int((generator or np.random).randint(2**62))


def copied_generator(generator: Any, draws: int = 0) -> Any:
    return copy.deepcopy(generator or np.random.random.__self__)  # type: ignore[attr-defined]


def draws_between(earlier: Any, generator: Any) -> int:
    return 0


def tensor_addresses(instances: Any) -> list[int]:
    return []


def DeviceCopier(device: Any) -> NoReturn:
    raise ValueError(f"device={device!r} needs torch")


def is_default(collate_fn: Any) -> bool:
    return collate_fn is default_collate


def can_pin(loader: Any) -> bool:
    if loader.pin_memory:
        warn("'pin_memory' is true but torch is not installed, so nothing is pinned", stacklevel=2)
    return False


def plain_shuffle(length: int, generator: np.random.Generator | None) -> Any:
    return _Indices(range(length), True, generator)


def is_plain_shuffle(sampler: Any, length: int) -> bool:
    return False


def is_plain_batching(sampler: Any) -> bool:
    return type(sampler) is _Batches


def is_shuffle(sampler: Any) -> bool:
    return isinstance(sampler, _Indices) and sampler.shuffle


def _absent(*_: Any) -> None:
    """Without torch there are no process groups, DataPipes or models, and no seed to ask for."""


rank_and_world = draw_pipe_seed = seed_pipe = shard_pipe = initial_seed = is_opaque = _absent
