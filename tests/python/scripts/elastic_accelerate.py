"""`ringfeed.DistributedSampler` under Accelerate, on however many processes there are."""

from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches
from accelerate.utils import set_seed

import ringfeed
from helpers.rank_records import Points, write


def prepared(dataset, global_batch, *, is_stateful=False, **options):
    config = DataLoaderConfiguration(use_stateful_dataloader=is_stateful)
    accelerator = Accelerator(cpu=True, dataloader_config=config)
    set_seed(1, device_specific=True)
    sampler, size = ringfeed.DistributedSampler(dataset, **options), global_batch // accelerator.num_processes
    return accelerator, accelerator.prepare(
        ringfeed.DataLoader(dataset, size, sampler=sampler, num_workers=1)
    )


def two_epochs(name, global_batch, checkpoint=None):
    """Saves two steps into the second epoch, or goes on from there."""
    accelerator, loader = prepared(Points(), global_batch, is_stateful=True)
    if checkpoint:
        accelerator.load_state(checkpoint)
    for epoch in range(bool(checkpoint), 2):
        for step, batch in enumerate(loader, 1):
            write(name, batch)
            if (epoch, step, checkpoint) == (1, 2, None):
                accelerator.save_state(name)


def rest_by_skipping(name, global_batch):
    _, loader = prepared(Points(), global_batch)
    loader.set_epoch(1)
    for batch in skip_first_batches(loader, 2):
        write(name, batch)


def evaluate():
    accelerator, loader = prepared(range(13), 8)
    assert sorted(index for batch in loader for index in accelerator.gather_for_metrics(batch)) == [
        *range(13)
    ]
