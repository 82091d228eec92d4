"""`ringfeed.patch_accelerate`.

Accelerate takes a loader apart and builds torch's own from the attributes in one table. The patch adds
ringfeed's options to that table and changes what is built. It replaces no function that a program may
have imported already.
"""

import weakref
from functools import cache, wraps
from typing import Any, Literal

from ._loader import DataLoader
from ._random import mix
from ._recipe import Seeds


def patch_accelerate(*, on_error: Literal["raise", "skip"] = "raise", max_skipped: int = 100) -> None:
    """Makes Accelerate, and so Hugging Face's Trainer, prepare every loader as a `ringfeed.DataLoader`.

    A ringfeed loader keeps its own options. The arguments are for loaders that have none, such as those
    that the Trainer makes.
    """
    from accelerate import data_loader

    # Refuses bad options now, not in the middle of someone else's code.
    DataLoader([0], on_error=on_error, max_skipped=max_skipped)
    _patch_classes()
    data_loader._PYTORCH_DATALOADER_KWARGS.update(on_error=on_error, max_skipped=max_skipped, _serial=0)


def _build(dataset: Any, *, _serial: int = 0, **options: Any) -> DataLoader[Any]:
    return DataLoader(dataset, **options)


class _Anchor:
    """Derives the workers' seeds from what a resumed Trainer has again: its seed, epoch and step.

    The seed that the loader draws would not do, because the Trainer restores its generators only after
    it has made a new loader for the rest of the epoch.
    """

    def __init__(self, adapter: Any) -> None:
        self._adapter = weakref.ref(adapter)

    def __call__(self, seeds: Seeds) -> Seeds:
        import torch

        if (adapter := self._adapter()) is None:
            return seeds
        loader = adapter.base_dataloader
        epoch = max(seeds.epoch, getattr(adapter, "iteration", 0))
        root = (loader.generator or torch).initial_seed(), adapter._serial
        offset = getattr(loader._index_sampler, "skip_batches", 0)
        if loader.persistent_workers:
            return Seeds(mix(*root) >> 1, epoch, epoch, offset)
        return Seeds(mix(*root, epoch) >> 1, 0, epoch, offset)


@cache
def _patch_classes() -> None:
    from accelerate import Accelerator, data_loader

    adapter = data_loader.DataLoaderAdapter
    make, load, prepare = adapter.__init__, adapter.load_state_dict, Accelerator.prepare_data_loader

    @wraps(make)
    def make_ringfeed(self: Any, dataset: Any, use_stateful_dataloader: bool = False, **options: Any) -> None:
        make(self, dataset, False, **options)
        self.use_stateful_dataloader, self._serial = use_stateful_dataloader, options.get("_serial", 0)
        self.base_dataloader._anchor = _Anchor(self)

    @wraps(load)
    def load_with_epoch(self: Any, state_dict: dict[str, Any]) -> None:
        load(self, state_dict)
        self.dl_state_dict = self.base_dataloader.state_dict()
        if seeds := state_dict["seeds"]:
            # Accelerate gives the sampler this number at each `iter`, and does not save it.
            self.iteration = seeds["epoch"] + state_dict["finished"]

    @wraps(prepare)
    def prepare_and_number(self: Any, data_loader: Any, *arguments: Any, **options: Any) -> Any:
        prepared = prepare(self, data_loader, *arguments, **options)
        if prepared is not data_loader:
            # Two loaders of one program must not make the same draws.
            prepared._serial = len(self._dataloaders)
        return prepared

    data_loader.DataLoader = _build
    adapter.__init__, adapter.load_state_dict = make_ringfeed, load_with_epoch
    Accelerator.prepare_data_loader = prepare_and_number
