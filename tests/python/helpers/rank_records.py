"""A data set that shows where its samples were made, and a record of each rank's steps."""

import json
import os
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch

import ringfeed

SAMPLES = 48


class Points(torch.utils.data.Dataset):
    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        noise = torch.rand((), dtype=torch.float64).item()
        x = torch.tensor([index / SAMPLES, noise])
        role = Path("/proc/self/comm").read_text().strip()
        return {
            "x": x,
            "y": x.sum(0, keepdim=True),
            "index": index,
            "noise": noise,
            "worker": worker_of(role),
        }


def shuffled_stream():
    import datasets

    indices = datasets.Dataset.from_dict({"index": range(SAMPLES)}).to_iterable_dataset(num_shards=4)
    return indices.shuffle(seed=0, buffer_size=8, max_buffer_input_shards=1).map(
        lambda row: (
            Points()[row["index"]]
            | {"noise": 0.0, "x": torch.ones(2) * row["index"] / SAMPLES, "y": torch.ones(1)}
        )
    )


def table():
    """Each rank writes a file of its own."""
    name = f"table{os.environ.get('RANK', 0)}.parquet"
    if not Path(name).exists():
        pq.write_table(pa.table({"index": range(SAMPLES)}), name)
    return ringfeed.Parquet(name)


def mixed_table():
    parts = [range(10), range(10, SAMPLES)]
    return ringfeed.Mix([torch.utils.data.Subset(table(), rows) for rows in parts])


def write_indices(name, epochs):
    Path(f"{name}.rank{os.environ.get('RANK', 0)}").write_text("\n".join(map(json.dumps, epochs)))


def worker_of(role):
    """A number, because Accelerate and the Trainer pass on only tensors. It is -1 in the trainer."""
    return int(role.removeprefix("rf:prefetch-")) if role.startswith("rf:prefetch-") else -1


def write(name, batch):
    append(name, {key: batch[key].tolist() for key in ("index", "noise", "worker")})


def append(name, step):
    with open(f"{name}.rank{os.environ.get('RANK', 0)}", "a") as file:
        print(json.dumps(step), file=file)


def read(name):
    return [
        list(map(json.loads, file.read_text().splitlines())) for file in sorted(Path().glob(f"{name}.rank*"))
    ]


def samples(name):
    """`read` without the workers' numbers, since any worker may make a batch once batches are slow."""
    return [[(step["index"], step["noise"]) for step in steps] for steps in read(name)]


def global_batches(name):
    """Each step's samples and their draws, whichever ranks had them."""
    return [
        sorted(pair for batch in step for pair in zip(batch["index"], batch["noise"], strict=True))
        for step in zip(*read(name), strict=True)
    ]


def save_weights(name, model):
    if os.environ.get("RANK", "0") == "0":
        torch.save(list(model.state_dict().values()), f"{name}.pt")
