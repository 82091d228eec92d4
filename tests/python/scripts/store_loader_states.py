"""The loaders whose states are in `fixtures`, and a program that stores those of the installed version."""

import itertools
import sys
from pathlib import Path

import torch
from torch.utils import data

import ringfeed
from helpers.loaders import Counted, Made, Shards, draws


def hugging_face():
    import datasets

    numbers = datasets.Dataset.from_dict({"n": range(40)}).to_iterable_dataset(num_shards=2)
    return numbers.shuffle(seed=0, buffer_size=8)


def under_lightning():
    import pyarrow as pa
    import pyarrow.parquet as pq
    from lightning.fabric.utilities.distributed import DistributedSamplerWrapper

    pq.write_table(pa.table({"n": range(40)}), "stored.parquet")
    table = ringfeed.Parquet("stored.parquet")
    return ringfeed.DataLoader(table, 2, sampler=DistributedSamplerWrapper(table.sampler(), 2, 0))


LOADERS = {
    "map": lambda: ringfeed.DataLoader(Made(22, draws), 4, shuffle=True, num_workers=2),
    "iterable": lambda: ringfeed.DataLoader(Counted([9, 4]), 2, num_workers=2),
    "replayed": lambda: ringfeed.DataLoader(Shards([9, 4]), 2, num_workers=2),
    "distributed": lambda: ringfeed.DataLoader(
        range(40), 2, sampler=data.DistributedSampler(range(40), 2, 1)
    ),
    "no workers": lambda: ringfeed.DataLoader(Shards([9], int), 2),
    "no workers, with a state": lambda: ringfeed.DataLoader(
        Counted([9]), 2, collate_fn=lambda samples: torch.tensor([sample[0] for sample in samples])
    ),
    "hugging face": lambda: ringfeed.DataLoader(hugging_face(), 2, num_workers=1),
    "under lightning": under_lightning,
}


def listed(batches):
    """Each batch as a list of its fields, of which the first says which samples it has."""
    fields = (
        batch.values() if isinstance(batch, dict) else batch if isinstance(batch, list) else [batch]
        for batch in batches
    )
    return [[field.tolist() for field in batch] for batch in fields]


if __name__ == "__main__":
    stored = {}
    for name in sys.argv[2:] or LOADERS:
        batches = iter(loader := LOADERS[name]())
        list(itertools.islice(batches, 3))
        stored[name] = {"state": loader.state_dict(), "rest": listed(batches)}
    torch.save(stored, Path(sys.argv[1]))
