"""Keeps ringfeed's loaders through Accelerate. `import_hooks` applies it.

Accelerate takes a loader apart and builds torch's own from the attributes in one table. The patch adds
ringfeed's options to that table and changes what is built. It replaces no function that a program may
have imported already. It imports ringfeed's other modules late, because it may run while one of them is
being imported.
"""

import inspect
import sys
import weakref
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial, wraps
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from .._loader.options import OnError, OnMismatch, Options

if TYPE_CHECKING:
    from .._datasets.batching import Batching
    from .._inspect.samplers import Samplers
    from .._loader.config import Seeds


def patch_accelerate(
    *,
    on_error: OnError = "raise",
    max_skipped: int = 100,
    on_mismatch: OnMismatch = "raise",
    allow_duplicates: bool = False,
) -> None:
    """Makes Accelerate prepare torch's loaders as `ringfeed.DataLoader`s.

    Hugging Face's Trainer makes such loaders. A ringfeed loader needs no call, and keeps its own options.

    Args:
        on_error, max_skipped, on_mismatch, allow_duplicates: The options of those loaders. `DataLoader`
            describes each.

    Example:
        >>> import accelerate, torch
        >>> ringfeed.patch_accelerate(on_error="skip")
        >>> loader = accelerate.Accelerator(cpu=True).prepare(torch.utils.data.DataLoader(range(6)))
        >>> isinstance(loader, ringfeed.DataLoader), loader.on_error
        (True, 'skip')
    """
    from accelerate import data_loader

    from .._common import import_hooks

    import_hooks.watch()
    options = Options(on_error, max_skipped, on_mismatch, allow_duplicates)
    data_loader._PYTORCH_DATALOADER_KWARGS["_ringfeed_options"] = options


def patch(accelerator_module: ModuleType) -> None:
    module: Any = sys.modules["accelerate.data_loader"]
    attrgetter("DataLoaderAdapter._update_state_dict", "DataLoaderDispatcher._fetch_batches")(module)
    sharding, skipping = module.BatchSamplerShard, module.SkipBatchSampler
    sharding._ringfeed_batching, skipping._ringfeed_batching = _sharded, _skipping
    module._PYTORCH_DATALOADER_KWARGS.update(
        _ringfeed_options=None,
        _ringfeed_compiles=False,
        _ringfeed_serial=0,
        _ringfeed_automatic=None,
        _ringfeed_engine=None,
    )
    module.DataLoader = _builder(module.DataLoader)
    _patch_adapter(module.DataLoaderAdapter)
    _patch_shard(module.DataLoaderShard)
    _patch_dispatcher(module.DataLoaderDispatcher)
    _patch_accelerator(accelerator_module.Accelerator)
    names = vars(accelerator_module)
    names["save_accelerator_state"] = _with_whole_files(names["save_accelerator_state"])


def _builder(torch_loader: Any) -> Any:
    """Stands for torch's class in Accelerate's module. Given ringfeed's options, it builds its loader."""

    class Building(type):
        def __call__(cls, *arguments: Any, **options: Any) -> Any:
            own = options.pop("_ringfeed_options", None)
            compiles = options.pop("_ringfeed_compiles", False)
            automatic = options.pop("_ringfeed_automatic", None) or {}
            engine: Any = options.pop("_ringfeed_engine", None) or "local"
            options.pop("_ringfeed_serial", None)
            if own is not None:
                from .._loader.loader import DataLoader

                loader: Any = DataLoader(*arguments, **(options | automatic | asdict(own)), engine=engine)
                loader._ringfeed_compiles = compiles
                return loader
            return (torch_loader if cls is stand_in else super().__call__)(*arguments, **options)

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, torch_loader) if cls is stand_in else super().__instancecheck__(value)

    stand_in = Building("DataLoader", (torch_loader,), {})
    return stand_in


def _is_ours(adapter: Any) -> bool:
    return "_ringfeed_serial" in getattr(adapter, "__dict__", ())


def _samplers(adapter: Any) -> "Samplers":
    from .._inspect.samplers import Samplers

    return Samplers(adapter.base_dataloader._index_sampler)


def _shufflers(adapter: Any) -> list[Any]:
    from .._datasets.shuffler import shufflers

    return shufflers(_samplers(adapter))


def _elastic_samplers(adapter: Any) -> list[Any]:
    from .._datasets.batching import elastic_samplers

    return elastic_samplers(_samplers(adapter))


def _has_our_part(adapter: Any) -> bool:
    return _is_ours(adapter) or bool(_shufflers(adapter) or _elastic_samplers(adapter))


def _sharded(shard: Any, whole: "Batching") -> "Batching":
    """The batches of a `BatchSamplerShard`. `gather_for_metrics` relies on where their padding stands."""
    from .._datasets.steps import Share

    ranks, size, end = shard.num_processes, whole.batch_size, whole.end
    size = size // ranks if size and shard.split_batches else size
    if size and shard.even_batches and not whole.drop_last:
        end += -end % (size * ranks)
    share = Share(shard.process_index, ranks, shard.even_batches or whole.drop_last, is_strided=False)
    return whole._replace(share=share, end=end, batch_size=size)


def _skipping(skipper: Any, whole: "Batching") -> "Batching":
    return whole._replace(skipped=whole.skipped + skipper.skip_batches)


def _leave_splitting(adapter: Any) -> None:
    """Accelerate splits the batches itself, so ringfeed's samplers have to give it their whole order."""
    for sampler in _shufflers(adapter):
        # Accelerate gives the sampler a generator if it will share one.
        sampler.leave_splitting(must_agree=sampler.generator is None and _is_split(adapter))
    for sampler in _elastic_samplers(adapter):
        sampler._leave_splitting(is_split=_dispatches(adapter) or _is_split(adapter))
        for outer in _samplers(adapter).chain().values():
            if hasattr(outer, "even_batches") and not getattr(sampler, "pad", True):
                outer.even_batches = False


class _SeedOverride:
    """Derives the workers' seeds from what a resumed Trainer has again: its seed, epoch and step.

    The seed that the loader draws would not do, because the Trainer restores its generators only after
    it has made a new loader for the rest of the epoch.
    """

    def __init__(self, adapter: Any) -> None:
        self._adapter = weakref.ref(adapter)

    def __call__(self, seeds: "Seeds") -> "Seeds":
        import torch

        from .._inspect.rng import mix

        if (adapter := self._adapter()) is None:
            return seeds
        loader = adapter.base_dataloader
        epoch = max(seeds.epoch, getattr(adapter, "iteration", 0))
        root = (loader.generator or torch).initial_seed(), adapter._ringfeed_serial
        seeds = seeds._replace(epoch=epoch, offset=getattr(loader._index_sampler, "skip_batches", 0))
        if loader.persistent_workers:
            return seeds._replace(base=mix(*root) >> 1, round=epoch)
        return seeds._replace(base=mix(*root, epoch) >> 1, round=0)


def _patch_adapter(adapter: Any) -> None:
    make, update, load = adapter.__init__, adapter._update_state_dict, adapter.load_state_dict

    @wraps(make)
    def make_ringfeed(self: Any, dataset: Any, use_stateful_dataloader: bool = False, **options: Any) -> None:
        from .patch import settings_in_force

        serial = options.pop("_ringfeed_serial", 0)
        if options.get("_ringfeed_options") is None and (settings := settings_in_force()):
            options.update(_ringfeed_options=settings.options, _ringfeed_compiles=settings.compiles)
        if options.get("_ringfeed_options") is None:
            options = {name: value for name, value in options.items() if not name.startswith("_ringfeed_")}
            make(self, dataset, use_stateful_dataloader, **options)
        else:
            make(self, dataset, False, **options)
            self.use_stateful_dataloader, self._ringfeed_serial = use_stateful_dataloader, serial
            self.base_dataloader._seed_override = _SeedOverride(self)
        _leave_splitting(self)

    @wraps(update)
    def update_with_epoch(self: Any) -> None:
        update(self)
        if _is_ours(self):
            # Accelerate gives the sampler this number at each `iter`, and does not save it.
            self.dl_state_dict["iteration"] = getattr(self, "iteration", 0)
            if _reads_by_index_here(self.base_dataloader):
                self.dl_state_dict["read_ahead"] = _read_ahead(self)

    @wraps(load)
    def load_with_epoch(self: Any, state_dict: dict[str, Any]) -> None:
        if not _is_ours(self):
            load(self, state_dict)
            return
        state_dict = vars(self).pop("_own_state", None) or state_dict
        load(self, state_dict)
        self.dl_state_dict = self.base_dataloader.state_dict()
        if seeds := state_dict["seeds"]:
            self.iteration = state_dict.get("iteration", seeds["epoch"]) + state_dict["finished"]

    adapter.__init__, adapter._update_state_dict = make_ringfeed, update_with_epoch
    adapter.load_state_dict = load_with_epoch


def _reads_by_index_here(loader: Any) -> bool:
    from .._backend import backend

    return not (loader.num_workers or backend.is_iterable(loader.dataset))


def _read_ahead(adapter: Any) -> dict[str, Any]:
    """Describes what Accelerate reads next, between taking the loader's state and saving the generators."""
    from .._inspect import rng

    is_for_all = _dispatches(adapter) and not adapter.split_batches
    return {"random": rng.capture(), "batches": adapter.state.num_processes if is_for_all else 1}


def _dispatches(adapter: Any) -> bool:
    return issubclass(type(adapter), sys.modules["accelerate.data_loader"].DataLoaderDispatcher)


def _is_split(adapter: Any) -> bool:
    chain = _samplers(adapter).chain().values()
    return any(getattr(sampler, "num_processes", 1) > 1 for sampler in chain)


def _patch_shard(shard: Any) -> None:
    iterate, set_epoch = shard.__iter__, shard.set_epoch

    @wraps(iterate)
    def iterate_in_one_order(self: Any) -> Iterator[Any]:
        if _has_our_part(self) and _is_split(self):
            _agree_on_order(self)
        yield from iterate(self)

    @wraps(set_epoch)
    def set_every_epoch(self: Any, epoch: int) -> None:
        set_epoch(self, epoch)
        if _has_our_part(self):
            # Accelerate's own search ends before the sampler of a loader that skips batches.
            _samplers(self).set_epoch(epoch)

    shard.__iter__, shard.set_epoch = iterate_in_one_order, set_every_epoch


def _agree_on_order(shard: Any) -> None:
    """Gives every rank the order of rank 0, since each takes its batches from the whole order."""
    from accelerate.data_loader import SeedableRandomSampler

    from .._backend.with_torch import from_rank_zero

    for sampler in _samplers(shard).chain().values():
        if isinstance(sampler, SeedableRandomSampler):
            sampler.initial_seed = from_rank_zero(sampler.initial_seed)
    for sampler in _shufflers(shard):
        sampler._seed = from_rank_zero(sampler._seed)
    for sampler in _elastic_samplers(shard):
        sampler.seed = from_rank_zero(sampler.seed)
    generator = shard.synchronized_generator
    if generator is not None and "generator" not in (shard.rng_types or ()):
        generator.set_state(from_rank_zero(generator.get_state()))


def _patch_dispatcher(dispatcher: Any) -> None:
    """Saves the state before the dispatcher reads one batch ahead for every rank."""
    fetch = dispatcher._fetch_batches

    @wraps(fetch)
    def fetch_after_saving(self: Any, iterator: Any) -> Any:
        if not _is_ours(self) or self.state.process_index != 0:
            return fetch(self, iterator)
        self._update_state_dict()
        before = self.dl_state_dict
        try:
            return fetch(self, iterator)
        finally:
            self.dl_state_dict = before

    dispatcher._fetch_batches = fetch_after_saving


def _patch_accelerator(accelerator: Any) -> None:
    prepare = accelerator.prepare_data_loader

    @wraps(prepare)
    def prepare_and_number(self: Any, data_loader: Any, *arguments: Any, **options: Any) -> Any:
        from .._datasets.mix_samplers import with_mixing_sampler
        from .packed_rows import keep_documents_apart

        keep_documents_apart(data_loader)
        data_loader = with_mixing_sampler(data_loader, getattr(self.dataloader_config, "data_seed", None))
        prepared = prepare(self, data_loader, *arguments, **options)
        if prepared is not data_loader and _is_ours(prepared):
            from .._datasets.batching import batching_of

            # Two loaders of one program must not make the same draws.
            prepared._ringfeed_serial = len(self._dataloaders)
            is_elastic = batching_of(prepared.base_dataloader._index_sampler) is not None
            if prepared.use_stateful_dataloader and (self.num_processes > 1 or is_elastic):
                name = f"ringfeed_state_{len(self._dataloaders) - 1}_rank_{{}}.bin".format
                # Any number of ranks may have saved an elastic state, and the first one's serves all.
                saved, loaded = name(self.process_index), name(0 if is_elastic else self.process_index)
                self.register_save_state_pre_hook(partial(_save_own_state, weakref.ref(prepared), saved))
                self.register_load_state_pre_hook(partial(_find_own_state, weakref.ref(prepared), loaded))
        return prepared

    accelerator.prepare_data_loader = prepare_and_number


def _with_whole_files(save: Any) -> Any:
    """All ranks write a loader's state to one file at once, which can leave a mixture that does not load.

    So each rank then replaces that file in one step, and the last one to do so leaves it whole.
    """

    @wraps(save)
    def save_and_replace(*arguments: Any, **options: Any) -> Any:
        import torch

        folder, given = save(*arguments, **options), inspect.signature(save).bind(*arguments, **options)
        for number, loader in enumerate(given.arguments["dataloaders"]):
            if getattr(loader, "use_stateful_dataloader", False) and _is_ours(loader):
                shared = Path(folder, f"dl_state_dict_{number}.bin" if number else "dl_state_dict.bin")
                own = shared.with_suffix(f".rank{given.arguments['process_index']}")
                torch.save(loader.state_dict(), own)
                own.replace(shared)
        return folder

    return save_and_replace


def _save_own_state(adapter: Any, name: str, _models: Any, _weights: Any, folder: str) -> None:
    """Gives each rank's state a file of its own, since `save_state` has all ranks write to one."""
    import torch

    if (prepared := adapter()) is not None:
        torch.save(prepared.state_dict(), Path(folder, name))


def _find_own_state(adapter: Any, name: str, _models: Any, folder: str) -> None:
    import torch

    if (prepared := adapter()) is not None and Path(folder, name).exists():
        prepared._own_state = torch.load(Path(folder, name), weights_only=True)
