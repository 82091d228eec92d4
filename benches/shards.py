"""`ShardSampler`: the shards that each rank reads, and its cost with a billion samples."""

import tempfile
from itertools import islice
from pathlib import Path
from time import perf_counter

import numpy as np

import ringfeed


def token_files(folder: str, sizes: list[int]) -> ringfeed.TokenFile:
    """Sparse files, with so many samples in each."""
    for number, size in enumerate(sizes):
        with Path(folder, f"{number:06}.bin").open("wb") as file:
            file.truncate(size)
    return ringfeed.TokenFile(folder, 1, dtype=np.uint8)


def most_open(files: np.ndarray) -> int:
    """The most shards that a rank is in the middle of. One that it leaves for 1,000 samples is closed."""
    changes = np.zeros(len(files) + 1, int)
    by_file = np.argsort(files, kind="stable")
    is_visit_over = (np.diff(files[by_file]) != 0) | (np.diff(by_file) > 1000)
    changes[by_file[np.r_[True, is_visit_over]]] += 1
    changes[by_file[np.r_[is_visit_over, True]] + 1] -= 1
    return int(changes.cumsum().max())


def locality() -> None:
    sizes = np.random.default_rng(0).integers(500, 1500, 1024)
    with tempfile.TemporaryDirectory() as folder:
        data, file_of = token_files(folder, sizes.tolist()), np.repeat(range(len(sizes)), sizes)
        print("shards, ranks, most read by a rank, most open in a rank, machines of 8 ranks for each")
        for shards, ranks in [(16, 1), (16, 8), (16, 16), (16, 24), (16, 64), (48, 24), (64, 64), (256, 64)]:
            whole = file_of[list(ringfeed.ShardSampler(data, 1, 0, shards=shards))]
            shares = [whole[rank::ranks] for rank in range(ranks)]
            machines = [np.concatenate(shares[first : first + 8]) for first in range(0, ranks, 8)]
            read = max(len(np.unique(share)) for share in shares)
            fetched = sum(len(np.unique(machine)) for machine in machines) / len(sizes)
            print(f"{shards}, {ranks}, {read}, {max(map(most_open, shares))}, {fetched:.2f}")


def billion() -> None:
    with tempfile.TemporaryDirectory() as folder:
        data, start = token_files(folder, [10_000] * 100_000), perf_counter()
        indices = iter(ringfeed.ShardSampler(data))
        next(indices)
        first = perf_counter()
        list(islice(indices, 1_000_000))
        print(f"first index: {first - start:.3f} s; then {1 / (perf_counter() - first):.2f} million a second")


if __name__ == "__main__":
    locality()
    billion()
