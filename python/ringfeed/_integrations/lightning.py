"""What Lightning needs in order to give every sample once. `import_hooks` applies it.

It imports ringfeed's other modules late, because it may run while one of them is being imported.
"""

import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import wraps
from operator import attrgetter
from types import ModuleType
from typing import Any

State = dict[str, Any]


def _is_ours(loader: Any) -> bool:
    module = sys.modules.get("ringfeed._loader.loader")
    return module is not None and isinstance(loader, module.DataLoader)


def patch_samplers(module: ModuleType) -> None:
    """Lightning splits any sampler by listing it on every rank and shuffling the list.

    That needs one order on all ranks, and would scatter the rows that are decoded together. So ringfeed's
    sampler is asked for each rank's share instead.
    """
    listing, wrapper = module._DatasetSamplerWrapper, module.DistributedSamplerWrapper
    make, iterate = listing.__init__, wrapper.__iter__

    @wraps(make)
    def make_whole(self: Any, sampler: Any) -> None:
        from .._datasets.shuffler import Shuffler

        if isinstance(sampler, Shuffler):
            sampler.leave_splitting(must_agree=True)
        make(self, sampler)

    @wraps(iterate)
    def iterate_share(self: Any) -> Iterator[Any]:
        from torch.utils.data import DistributedSampler

        from .._datasets.shuffler import Shuffler

        sampler = self.dataset._sampler
        if isinstance(sampler, Shuffler) and sampler._is_torchs():
            # Lightning replaced torch's sampler, where it wraps any other.
            return DistributedSampler.__iter__(self)
        if not isinstance(sampler, Shuffler) or sampler._has_old_order:
            return iterate(self)  # type: ignore[no-any-return]
        return sampler.rows(range(self.rank, self.total_size, self.num_replicas), self.seed, self.epoch)

    vars(iterate_share)["_ringfeed_takes_rows"] = True
    listing.__init__, wrapper.__iter__ = make_whole, iterate_share


def _agree_on_seeds(loader: Any) -> None:
    """Gives every rank the seeds of rank 0, since each takes its share of one order."""
    from torch.utils.data import DataLoader, DistributedSampler

    from .._backend.with_torch import from_rank_zero
    from .._datasets.batching import elastic_samplers
    from .._datasets.shuffler import shufflers
    from .._inspect.samplers import Samplers

    if not isinstance(loader, DataLoader):
        return
    samplers = Samplers(loader._index_sampler)
    elastic = elastic_samplers(samplers)
    if (samplers.ranks() or 1) == 1 or not (_is_ours(loader) or shufflers(samplers) or elastic):
        return
    for sampler in samplers.chain().values():
        is_distributed = isinstance(sampler, DistributedSampler) and hasattr(sampler, "seed")
        if is_distributed or any(sampler is one for one in elastic):
            sampler.seed = from_rank_zero(sampler.seed)
    for shuffler in shufflers(samplers):
        shuffler._seed = from_rank_zero(shuffler._seed)


def _patch_splitting(owner: Any) -> None:
    """Keeps Lightning from splitting batches that ringfeed's sampler has split already."""
    is_required = owner._requires_distributed_sampler

    @wraps(is_required)
    def is_still_required(self: Any, dataloader: Any) -> bool:
        from .._datasets.length_grouped import LengthGroupedSampler

        splits_itself = isinstance(getattr(dataloader, "_index_sampler", None), LengthGroupedSampler)
        return not splits_itself and is_required(self, dataloader)

    owner._requires_distributed_sampler = is_still_required


def patch_connector(module: ModuleType) -> None:
    _patch_splitting(module._DataConnector)


def patch_fabric(module: ModuleType) -> None:
    set_up = module.Fabric._setup_dataloader
    _patch_splitting(module.Fabric)

    @wraps(set_up)
    def set_up_in_one_order(self: Any, dataloader: Any, *arguments: Any, **options: Any) -> Any:
        wrapped = set_up(self, dataloader, *arguments, **options)
        # Fabric makes a new loader if it has added a sampler, which every rank then does.
        if wrapped._dataloader is not dataloader:
            _agree_on_seeds(wrapped._dataloader)
        return wrapped

    module.Fabric._setup_dataloader = set_up_in_one_order


def patch_checkpoints(module: ModuleType) -> None:
    attrgetter("_DataFetcher", "CombinedLoader._state_dicts", "_FitLoop._load_combined_loader_states")(module)
    _patch_reading_ahead(module._DataFetcher)
    _patch_saving(module.CombinedLoader)
    _patch_loading(module._FitLoop)


def _stateful(combined: Any) -> list[Any]:
    """The loaders whose states Lightning saves, in that order."""
    return [
        one for one in combined.flattened if hasattr(one, "state_dict") and hasattr(one, "load_state_dict")
    ]


def _patch_reading_ahead(fetcher: Any) -> None:
    """Keeps the state from before the batch that Lightning reads ahead from a loader with no length."""
    fetch = fetcher.__next__

    @wraps(fetch)
    def fetch_after_saving(self: Any) -> Any:
        combined = self._combined_loader
        if self.length is not None or not getattr(self, "prefetch_batches", 0):
            return fetch(self)
        combined._states_behind = [one.state_dict() if _is_ours(one) else None for one in _stateful(combined)]
        try:
            return fetch(self)
        except StopIteration:
            del combined._states_behind
            raise

    fetcher.__next__ = fetch_after_saving


def _patch_saving(combined_loader: Any) -> None:
    save = combined_loader._state_dicts

    @wraps(save)
    def save_all_ranks(self: Any) -> list[State]:
        states: list[State] = save(self)
        behind = getattr(self, "_states_behind", [None] * len(states))
        return [
            _with_other_ranks(earlier or state) if _is_ours(loader) else state
            for loader, state, earlier in zip(_stateful(self), states, behind, strict=True)
        ]

    combined_loader._state_dicts = save_all_ranks


def _with_other_ranks(state: State) -> State:
    """Adds the other ranks' states, since every rank makes a checkpoint and only one is written."""
    import torch.distributed as distributed

    # A rank that saves because it has failed cannot count on the others to join it.
    if not (distributed.is_available() and distributed.is_initialized()) or sys.exception():
        return state
    states: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(states, state)
    del states[distributed.get_rank()]
    return state | {"other_ranks": states}


def _count_new_steps(current: Any, choose: Any, loaders: list[Any]) -> None:
    """Lightning ends an epoch by its count of steps, which is off if the global batch has changed."""
    from .._datasets.batching import batching_of

    if not all(_is_ours(loader) and batching_of(loader._index_sampler) for loader in loaders):
        return
    from .._loader.elastic import steps_left

    loader = choose(loaders, key=len)
    if (left := steps_left(loader._index_sampler, loader.state_dict())) is not None:
        shift = len(loader) - left - current.ready
        for name in ("ready", "started", "processed", "completed"):
            setattr(current, name, getattr(current, name) + shift)


def _patch_loading(fit_loop: Any) -> None:
    load = fit_loop._load_combined_loader_states

    @wraps(load)
    def load_with_epochs_end(self: Any) -> None:
        combined, states = self._combined_loader, self._combined_loader_states_to_load
        # This runs on every rank, between the making of the training loaders and their first `iter`.
        for loader in combined.flattened if combined is not None else ():
            _agree_on_seeds(loader)
        loaders = _stateful(combined) if combined is not None else []
        if len(loaders) != len(states) or not any(map(_is_ours, loaders)):
            load(self)
            return
        # Lightning never asks past an epoch's last batch, and takes what follows for the next epoch.
        progress = self.epoch_loop.batch_progress
        is_over = not self.restarting or progress.is_last_batch
        for loader, state in zip(loaders, states, strict=True):
            if not _is_ours(loader):
                if self.restarting:
                    loader.load_state_dict(state)
            elif is_over:
                # The program may have other loaders for the next epoch.
                with suppress(ValueError):
                    loader.load_state_dict(state | {"is_spent": True})
            else:
                waits = combined._mode == "max_size" and state.get("finished") and progress.current.ready > 0
                loader.load_state_dict(state | {"waits_for_others": waits})
        if not is_over and len(loaders) == len(combined.flattened):
            _count_new_steps(progress.current, min if combined._mode == "min_size" else max, loaders)
        self._combined_loader_states_to_load = []

    fit_loop._load_combined_loader_states = load_with_epochs_end
