"""All that the loader needs to know about torch. `without_torch` defines the same names."""

import random
import sys
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.distributed
from torch.utils.data import (
    ConcatDataset,
    Dataset,
    DistributedSampler,
    IterableDataset,
    IterDataPipe,
    MapDataPipe,
    RandomSampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
    default_collate,
    default_convert,
    graph_settings,
)
from torch.utils.data import DataLoader as Loader
from torch.utils.data import get_worker_info as worker_info
from torch.utils.data._utils import collate, pin_memory, worker
from torch.utils.data.dataloader import _BaseDataLoaderIter as Iterator
from torch.utils.data.dataloader import _share_dist_seed

from .._native import SlotRegistry
from .devices import DeviceCopier

__all__ = [
    "Dataset",
    "DeviceCopier",
    "DistributedSampler",
    "Iterator",
    "Loader",
    "default_collate",
    "default_convert",
    "worker_info",
]

CUDA_DRIVER = "libcuda.so.1"
# The draws between two states of a generator are looked for among this many.
_MOST_DRAWS = 1 << 16

TENSOR: type | None = torch.Tensor
wrap: Callable[[Any], Any] | None = torch.from_numpy
"""What Rust calls on each array of a batch. None leaves the arrays as they are."""
as_tensor: Callable[[Any], Any] = torch.from_numpy
GENERATORS: dict[str, Any] = {"torch": torch.default_generator}
GENERATOR_TYPES: tuple[type, ...] = (torch.Generator,)
new_generator: Callable[[], Any] = torch.Generator
"""Makes a generator of the kind that `draw_seeds` draws from."""


def is_iterable(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset)


def fetches_batches(dataset: Any) -> bool:
    """Whether `dataset` has a `__getitems__` that is more than `Subset`'s loop over the samples."""
    while getattr(type(dataset), "__getitems__", None) is Subset.__getitems__:
        if type(dataset).__getitem__ is not Subset.__getitem__:
            return True
        dataset = dataset.dataset
    return bool(getattr(dataset, "__getitems__", None))


def subset_of(dataset: Any) -> tuple[Any, Any] | None:
    """The data set and the indices of a plain `Subset`."""
    return (dataset.dataset, dataset.indices) if type(dataset) is Subset else None


def parts_of(dataset: Any) -> list[Any] | None:
    """The data sets of a plain `ConcatDataset`."""
    return dataset.datasets if type(dataset) is ConcatDataset else None


def draw_seeds(count: int, generator: Any = None) -> list[int]:
    """Draws seeds from torch's generator. They are the same whether drawn together or one by one."""
    return torch.empty(count, dtype=torch.int64, device="cpu").random_(generator=generator).tolist()


def set_random_state(state: Any) -> None:
    """Gives torch's generator the state in which Rust's draws have left it, if there were any."""
    if state is not None:
        torch.default_generator.set_state(torch.from_numpy(state))


def draw_seed(generator: Any) -> int:
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator).item())


def seeded_from(generator: Any) -> Any:
    """The generator that a `RandomSampler` with none makes, if the global one stands as `generator` does."""
    return torch.Generator().manual_seed(draw_seed(generator))


def _words(count: int, generator: Any) -> Any:
    """Each of these numbers takes one draw."""
    return torch.empty(count, dtype=torch.int32, device="cpu").random_(generator=generator).numpy()


def copied_generator(generator: Any, draws: int = 0) -> Any:
    """A generator that is `draws` ahead of the given one, or of the global one."""
    copy = torch.Generator()
    copy.set_state((generator or torch.default_generator).get_state())
    _words(draws, copy)
    return copy


def draws_between(earlier: Any, generator: Any) -> int:
    """The draws that lead from `earlier` to the given or the global generator, or 0 if no few do."""
    words, (first, second) = _words(_MOST_DRAWS, earlier), _words(2, copied_generator(generator))
    return int(np.argmax((words[:-1] == first) & (words[1:] == second)))


def initial_seed() -> int | None:
    return torch.initial_seed()


def plain_shuffle(length: int, generator: Any) -> Any:
    """The sampler of `shuffle=True`."""
    return RandomSampler(range(length), generator=generator)


def is_plain_shuffle(sampler: Any, length: int) -> bool:
    """Whether `sampler` is torch's, and gives each of `length` indices once in a random order."""
    return type(sampler) is RandomSampler and not sampler.replacement and len(sampler) == length


def is_plain_batching(sampler: Any) -> bool:
    """Whether `sampler` only cuts the indices of its own `sampler` into batches of its `batch_size`."""
    return type(sampler) is torch.utils.data.BatchSampler


def is_shuffle(sampler: Any) -> bool:
    """Whether `sampler` is one of torch's that draw a random order."""
    return isinstance(sampler, RandomSampler | SubsetRandomSampler | WeightedRandomSampler)


def rank_and_world() -> tuple[int, int] | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return None


def from_rank_zero(value: Any) -> Any:
    """Rank 0's `value`. All ranks of the process group must ask together."""
    values = [value]
    if rank_and_world():
        torch.distributed.broadcast_object_list(values)
    return values[0]


def draw_pipe_seed(dataset: Any, generator: Any) -> int | None:
    """The seed that all workers of all ranks shuffle a DataPipe with."""
    if not isinstance(dataset, IterDataPipe):
        return None
    group = torch.distributed.new_group(backend="gloo") if rank_and_world() else None
    seed = int(_share_dist_seed(generator, group))
    if group is not None:
        torch.distributed.destroy_process_group(group)
    return seed


def seed_pipe(dataset: Any, seed: int | None) -> None:
    if seed is not None:
        graph_settings.apply_random_seed(dataset, torch.Generator().manual_seed(seed))


def shard_pipe(dataset: Any, shard: int, shards: int) -> None:
    if isinstance(dataset, IterDataPipe | MapDataPipe):
        graph_settings.apply_sharding(dataset, shards, shard)


def _seed_all_devices(seed: int) -> None:
    # For each kind of device, torch formats the whole stack from its source files, which takes milliseconds.
    limit, sys.tracebacklimit = getattr(sys, "tracebacklimit", None), 0
    try:
        torch.manual_seed(seed)
    finally:
        if limit is None:
            del sys.tracebacklimit
        else:
            sys.tracebacklimit = limit


def enter_worker(worker_id: int, workers: int, base_seed: int, dataset: Any) -> None:
    """Makes this process what torch's own worker would be."""
    # More threads would hang, if the trainer had used its OpenMP pool before the fork.
    torch.set_num_threads(1)
    random.seed(base_seed + worker_id)
    _seed_all_devices(base_seed + worker_id)
    np.random.seed(worker._generate_state(base_seed, worker_id))
    worker._worker_info = worker.WorkerInfo(
        id=worker_id, num_workers=workers, seed=base_seed + worker_id, dataset=dataset
    )
    # Collators that see worker info allocate in /dev/shm with this, for a queue that is not used here.
    private = classmethod(lambda cls, size, *, device="cpu": cls(size, device=device))
    torch.UntypedStorage._new_shared = private  # type: ignore[assignment, method-assign]


def add_collate(kind: type, handler: Callable[..., Any]) -> None:
    """Makes `default_collate` leave samples of this type to `handler`."""
    collate.default_collate_fn_map[kind] = handler


def is_default(collate_fn: Any) -> bool:
    """Whether `collate_fn` is `default_collate`, with no handler added for a type that Rust collates."""
    known = (torch.Tensor, np.ndarray, np.generic, bool, int, float, dict, list, tuple)
    return collate_fn is default_collate and not any(
        getattr(handler, "__module__", None) != collate.__name__
        and any(issubclass(kind, key) or np.generic in getattr(key, "__mro__", ()) for kind in known)
        for key, handler in collate.default_collate_fn_map.items()
    )


def dense_tensors(tensor: Any) -> Any:
    """Plain tensors on the CPU with the values of any tensor."""
    with torch._C.DisableTorchFunctionSubclass():
        if tensor.is_nested:
            return list(tensor.unbind())
        if tensor.layout != torch.strided:
            tensor = tensor.to_sparse_coo().coalesce()
            return tensor.indices(), tensor.values()
        return tensor.detach().cpu().as_subclass(torch.Tensor)


def is_opaque(value: Any) -> bool:
    """Whether `value` is a tensor or a model. Each training step would count as a change in a model."""
    if issubclass(type(value), torch.nn.Module):
        return next(value.parameters(), None) is not None
    return issubclass(type(value), torch.Tensor)


def tensor_addresses(instances: Callable[[type], list[Any]]) -> list[int]:
    """The addresses of the tensors and models among some objects. It fails unless all are on the CPU."""
    tensors = instances(torch.Tensor)
    for model in instances(torch.nn.Module):
        tensors += [*model.parameters(), *model.buffers()]
    if not all(tensor.is_cpu for tensor in tensors):
        raise ValueError("a tensor on a device may be shared with the trainer")
    return [tensor.data_ptr() for tensor in tensors]


def is_shared(tensor: Any) -> bool:
    """Whether forked processes see what is written to a tensor."""
    return bool(tensor.is_cpu and tensor.layout == torch.strided and tensor.is_shared())


def version_of(tensor: Any) -> int:
    """A number that grows when a tensor is changed in place, unless it is shared or being trained."""
    return 0 if is_shared(tensor) or tensor.requires_grad or tensor.is_inference() else int(tensor._version)


def can_pin(loader: Any) -> bool:
    if loader.pin_memory and loader.pin_memory_device:
        warnings.warn("pin_memory_device is deprecated; the current accelerator is used", stacklevel=2)
    if loader.pin_memory and not torch.accelerator.is_available():
        warnings.warn("'pin_memory' is true but no accelerator is found, so nothing is pinned", stacklevel=2)
        return False
    return bool(loader.pin_memory)


def pin(batch: Any) -> Any:
    """Copies to torch's own pinned memory, which it does not reuse before a non-blocking copy is over."""
    return pin_memory.pin_memory(batch)


@cache
def slot_registry(_pid: int) -> SlotRegistry:
    """What registers the slots of this process with CUDA."""
    torch.cuda.init()
    return SlotRegistry(CUDA_DRIVER)


def pinning_threads(count: int, copier: DeviceCopier | None) -> ThreadPoolExecutor:
    def prepare(device: int) -> None:
        torch.set_num_threads(1)
        torch.accelerator.set_device_index(device)

    index = (
        copier.device.index if copier and copier.wants_pinned else torch.accelerator.current_device_index()
    )
    return ThreadPoolExecutor(count, "ringfeed-pin", prepare, (index,))
