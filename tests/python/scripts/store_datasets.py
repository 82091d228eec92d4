"""A program that writes small data, and pickles data sets of it with the installed version.

It fills the working directory, which the pickles know only as `/proc/self/cwd`.
"""

import io
import pickle
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image
from safetensors.numpy import save_file
from torchvision import transforms as theirs

import ringfeed
from helpers.pictures import encoded, put, write_shard
from ringfeed import transforms as ours

ROOT = "/proc/self/cwd"


def write_data():
    rng = np.random.default_rng(0)
    photos = [encoded(Image.fromarray(rng.integers(0, 256, (6, 8, 3), np.uint8)), "PNG") for _ in range(2)]
    mask = encoded(Image.fromarray(rng.choice(np.uint8([0, 7]), (6, 8))), "PNG")
    np.save(boxes := io.BytesIO(), np.array([[1, 1, 4, 4]]))
    put("photos/a/0.png", photos[0])
    put("photos/b/0.png", photos[1])
    members = {"png": photos[0], "mask.png": mask, "boxes.npy": boxes.getvalue(), "cls": b"3", "txt": b"hi"}
    write_shard("shard.tar", [(f"{key}.{name}", value) for key in "ab" for name, value in members.items()])
    columns = {"image": photos, "ids": [[1], [2, 3]], "words": [["a"], []], "bbox": [[1, 1, 4, 4]] * 2}
    columns["objects"] = [[{"name": "cat", "area": 2}]] * 2
    pq.write_table(pa.table(columns), "table.parquet")
    save_file({"x": np.float32([[1, 2], [3, 4]]), "y": np.array([0, 1])}, "tensors.safetensors")
    np.arange(300, 312, dtype=np.uint16).tofile("tokens.bin")


def data_sets():
    own = [ours.CenterCrop(4), ours.RandomHorizontalFlip(1), ours.Normalize(0.5, 0.25)]
    mirror = partial(torch.flip, dims=[-1])
    mixed = theirs.Compose([ours.RandomCrop((6, 8)), mirror, theirs.ToTensor(), theirs.Normalize(0.5, 0.5)])
    folder = ringfeed.ImageFolder(f"{ROOT}/photos", ours.Compose(own), float, layout="HWC", cache_bytes=1e4)
    assert folder.samples and folder.targets and folder.class_to_idx
    return {
        "folder": folder,
        "folder with other steps": ringfeed.ImageFolder(f"{ROOT}/photos", mixed, layout="HWC"),
        "shards": ringfeed.TarShards(f"{ROOT}/shard.tar", own, columns=["png", "cls", "boxes.npy"]),
        "shards with a mask": ringfeed.TarShards(f"{ROOT}/shard.tar", mirror),
        "table": ringfeed.Parquet(f"{ROOT}/table.parquet", own, list_length=4),
        "tensors": ringfeed.Safetensors(f"{ROOT}/tensors.safetensors"),
        "tokens": ringfeed.TokenFile(f"{ROOT}/tokens.bin", 4, stride=3),
    }


if __name__ == "__main__":
    write_data()
    stored = {}
    for name, dataset in data_sets().items():
        sampler = dataset.sampler(5)
        samples = [dataset[row] for row in range(len(dataset))]
        pickled = pickle.dumps((dataset, sampler))
        stored[name] = {"pickle": pickled, "samples": samples, "order": list(sampler)}
    torch.save(stored, Path("pickles.pt"))
