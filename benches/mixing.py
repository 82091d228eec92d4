"""`Mix`, `DistributedSampler` and `PadCollator`: a first batch among a billion rows, and rates."""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
import transformers
from common import TARGET, medians
from torch.nn.utils.rnn import pad_sequence

import ringfeed

BILLION, ROW_LENGTH, BATCH_SIZE = 10**9, 2048, 32


def token_file(path: Path, rows: int, stride: int) -> ringfeed.TokenFile:
    """A file of zeros, which takes no room on the disk."""
    with path.open("wb") as file:
        file.truncate(2 * ((rows - 1) * stride + ROW_LENGTH))
    return ringfeed.TokenFile(path, ROW_LENGTH, stride=stride, dtype="uint16")


def seconds_to_first_batch(sources: list[Any], state: dict[str, Any] | None) -> float:
    """From making the mix to rank 5's first batch, on 8 ranks with 2 workers each."""
    started = time.perf_counter()
    mix = ringfeed.Mix(sources, [0.7, 0.3], BILLION)
    loader: Any = ringfeed.DataLoader(mix, 8, sampler=ringfeed.DistributedSampler(mix, 8, 5), num_workers=2)
    if state:
        loader.load_state_dict(state)
    next(batches := iter(loader))
    seconds = time.perf_counter() - started
    del batches
    return seconds


def late_state(sources: list[Any]) -> dict[str, Any]:
    """The state after 900 million rows, which so many ranks reach in one step."""
    mix = ringfeed.Mix(sources, [0.7, 0.3], BILLION)
    loader: Any = ringfeed.DataLoader(mix, 9, sampler=ringfeed.DistributedSampler(mix, BILLION // 10, 0))
    next(iter(loader))
    return dict(loader.state_dict())


def rate(make: Callable[[], Any], batches: int) -> float:
    """Samples a second, after the first few batches."""
    iterator = iter(make())
    for _ in islice(iterator, 20):
        pass
    started = time.perf_counter()
    count = sum(1 for _ in islice(iterator, batches))
    return count * BATCH_SIZE / (time.perf_counter() - started)


def sharded(dataset: Any, sampler: Any, kind: Any = ringfeed.DataLoader) -> Callable[[], float]:
    return partial(
        rate, lambda: kind(dataset, BATCH_SIZE, sampler=sampler(dataset, 2, 0), num_workers=2), 3000
    )


def mixing_rates(folder: Path) -> dict[str, Callable[[], float]]:
    files = [token_file(folder / f"small-{number}.bin", 200_000, 16) for number in range(2)]
    tensors = [torch.utils.data.TensorDataset(torch.rand(200_000, 64)) for _ in range(2)]
    ours, theirs, plain = ringfeed.DistributedSampler, torch.utils.data.DistributedSampler, range(400_000)
    return {
        "One TokenFile, torch's sampler": sharded(files[0], theirs),
        "One TokenFile": sharded(files[0], ours),
        "Mix of two TokenFiles": sharded(ringfeed.Mix(files, [0.7, 0.3]), ours),
        "ConcatDataset of two TensorDatasets": sharded(torch.utils.data.ConcatDataset(tensors), ours),
        "Mix of two TensorDatasets": sharded(ringfeed.Mix(tensors, [0.7, 0.3]), ours),
        "Python's numbers, torch's loader and sampler": sharded(plain, theirs, torch.utils.data.DataLoader),
        "Python's numbers, torch's sampler": sharded(plain, theirs),
        "Python's numbers": sharded(plain, ours),
    }


def padded_by_torch(samples: list[dict[str, Any]]) -> dict[str, Any]:
    ids = [torch.as_tensor(sample["input_ids"]) for sample in samples]
    return {
        "input_ids": pad_sequence(ids, True, 1),
        "attention_mask": pad_sequence(list(map(torch.ones_like, ids)), True),
        "labels": pad_sequence(ids, True, -100),
    }


def padding_rates() -> dict[str, Callable[[], float]]:
    random = np.random.default_rng(0)
    samples = [
        {"input_ids": random.integers(2, 50_000, size)} for size in random.integers(50, 1000, 2000)
    ] * 20
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "_": 1}, "?"))
    wrap: Any = transformers.PreTrainedTokenizerFast
    tokenizer = wrap(tokenizer_object=words, pad_token="_")
    ways: dict[str, tuple[Any, Any]] = {
        "torch's loader, transformers' collator": (
            torch.utils.data.DataLoader,
            transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        ),
        "torch's loader, pad_sequence": (torch.utils.data.DataLoader, padded_by_torch),
        "ringfeed's loader, PadCollator": (ringfeed.DataLoader, ringfeed.PadCollator(1, labels=True)),
    }
    return {
        name: partial(rate, partial(kind, samples, BATCH_SIZE, num_workers=2, collate_fn=collate), 400)
        for name, (kind, collate) in ways.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory(dir=TARGET) as folder:
        sources = [token_file(Path(folder, f"{rows}.bin"), rows, 1) for rows in (BILLION, BILLION // 10)]
        starts: dict[str, Callable[[], float]] = {
            "First batch": partial(seconds_to_first_batch, sources, None),
            "Resume after 900 million rows": partial(seconds_to_first_batch, sources, late_state(sources)),
        }
        for name, seconds in medians(starts, rounds).items():
            print(f"{name}: {seconds * 1000:.0f} ms", flush=True)
        for measures in (mixing_rates(Path(folder)), padding_rates()):
            for name, samples in medians(measures, rounds).items():
                print(f"{name}: {samples:,.0f} samples/s", flush=True)


if __name__ == "__main__":
    main()
