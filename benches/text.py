"""From JSON Lines to packed batches: cold beside PyTorch, warm beside `TokenFile`, and at scale."""

import argparse
import itertools
import json
import multiprocessing
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import TARGET, medians
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from transformers import AutoTokenizer

import ringfeed

LENGTH, BATCH_SIZE, WORKERS, END = 2048, 8, 2, 50256
MEGABYTES = 40
# transformers pins an older `tokenizers`, so 1.0 has a folder and a process of its own.
TOKENIZERS_1 = TARGET / "tokenizers-1"
ALONE = """
import json, sys, time, tokenizers
texts = [json.loads(line)["text"] for line in open(sys.argv[2])]
started = time.perf_counter()
tokenizer = tokenizers.Tokenizer.from_file(sys.argv[1]).compile()
loaded = time.perf_counter()
tokenizer.encode_batch(texts)
print(time.perf_counter() - started, time.perf_counter() - loaded)
"""


def gpt2() -> Any:
    return AutoTokenizer.from_pretrained("openai-community/gpt2")


def write_corpus(path: Path) -> None:
    """The Python files of some pinned packages, cut into documents of the lengths that web pages have."""
    packages, draw = Path(torch.__file__).parents[1], random.Random(0)
    files = [
        file for name in ("sklearn", "pandas", "torch") for file in sorted((packages / name).rglob("*.py"))
    ]
    lines = (line for file in files for line in file.read_text(errors="replace").splitlines(keepends=True))
    with path.open("w") as corpus:
        while corpus.tell() < MEGABYTES * 1e6:
            text = "".join(itertools.islice(lines, 1 + int(draw.lognormvariate(3.8, 1))))
            corpus.write(json.dumps({"text": text}) + "\n")


class Packing(IterableDataset[dict[str, torch.Tensor]]):
    """What people write: each worker tokenises its lines in batches, packs them, and shuffles in a buffer."""

    def __init__(self, path: Path, tokenizer: Any, has_threads: bool) -> None:
        self.path, self.tokenizer, self.has_threads = path, tokenizer.backend_tokenizer, has_threads

    def rows(self) -> Iterator[dict[str, torch.Tensor]]:
        worker = get_worker_info()
        assert worker
        os.environ["TOKENIZERS_PARALLELISM"] = str(self.has_threads).lower()
        ids = positions = np.zeros(0, np.int64)
        with self.path.open() as file:
            lines = itertools.islice(file, worker.id, None, worker.num_workers)
            while texts := [json.loads(line)["text"] for line in itertools.islice(lines, 256)]:
                new = [np.array([*encoding.ids, END]) for encoding in self.tokenizer.encode_batch_fast(texts)]
                ids = np.concatenate([ids, *new])
                positions = np.concatenate([positions, *(np.arange(len(document)) for document in new)])
                while len(ids) >= LENGTH:
                    own = np.minimum(positions[:LENGTH], np.arange(LENGTH))
                    row = {
                        "input_ids": ids[:LENGTH],
                        "labels": np.where(own, ids[:LENGTH], -100),
                        "position_ids": own,
                    }
                    yield {name: torch.from_numpy(values) for name, values in row.items()}
                    ids, positions = ids[LENGTH:], positions[LENGTH:]

    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
        rows = self.rows()
        while buffer := list(itertools.islice(rows, 1000)):
            random.shuffle(buffer)
            yield from buffer


def epoch_seconds(make_loader: Callable[[], Any]) -> float:
    started = time.perf_counter()
    for _ in make_loader():
        pass
    return time.perf_counter() - started


def cold(folder: Path, path: Path, rounds: int) -> None:
    def ours(how: Any, workers: int) -> float:
        def loader() -> Any:
            pack = ringfeed.Pack(ringfeed.Text(path, tokenizer, storage=ringfeed.Storage(cache)), LENGTH, how)
            return ringfeed.DataLoader(pack, BATCH_SIZE, shuffle=True, num_workers=workers)

        with tempfile.TemporaryDirectory(dir=folder) as cache:
            return epoch_seconds(loader)

    def theirs(has_threads: bool) -> float:
        dataset = Packing(path, tokenizer, has_threads)
        return epoch_seconds(lambda: DataLoader(dataset, BATCH_SIZE, num_workers=WORKERS))

    def text_alone() -> float:
        with tempfile.TemporaryDirectory(dir=folder) as cache:
            return epoch_seconds(lambda: [ringfeed.Text(path, tokenizer, storage=ringfeed.Storage(cache))])

    def crate_alone(figure: int) -> float:
        command = [sys.executable, "-c", ALONE, str(folder / "tokenizer.json"), str(path)]
        return float(
            subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(TOKENIZERS_1)}).split()[
                figure
            ]
        )

    if not TOKENIZERS_1.exists():
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "tokenizers==1.0.1"]
        subprocess.run([*install, "--target", str(TOKENIZERS_1)], check=True)
    tokenizer = gpt2()
    tokenizer.save_pretrained(folder)
    measures: dict[str, Callable[[], float]] = {
        "PyTorch, two workers": partial(theirs, False),
        "PyTorch, two workers with threads": partial(theirs, True),
        "ringfeed, two workers": partial(ours, "concatenate", WORKERS),
        "ringfeed, no workers": partial(ours, "concatenate", 0),
        "ringfeed, best-fit, two workers": partial(ours, "best-fit", WORKERS),
        "`Text` alone": text_alone,
        "`tokenizers` 1.0 alone, with loading": partial(crate_alone, 0),
        "`tokenizers` 1.0 alone, once loaded": partial(crate_alone, 1),
    }
    seconds = medians(measures, rounds)
    peer = min(figure for name, figure in seconds.items() if name.startswith("PyTorch"))
    print("| Cold | Seconds | Against PyTorch |\n|---|---|---|")
    for name, figure in seconds.items():
        print(f"| {name} | {figure:.3f} | {peer / figure:.1f}× |", flush=True)


def warm(folder: Path, path: Path, rounds: int) -> None:
    def rate(loader: Any) -> float:
        return 5 * len(loader.dataset) * LENGTH / 1e6 / sum(epoch_seconds(lambda: loader) for _ in range(5))

    text = ringfeed.Text(path, gpt2(), storage=ringfeed.Storage(folder))
    np.concatenate([np.append(text[n], END) for n in range(len(text))]).astype(np.uint16).tofile(
        folder / "ids.bin"
    )
    packs = ringfeed.Pack(text, LENGTH), ringfeed.Pack(text, LENGTH, "best-fit")
    datasets = {"`TokenFile`": ringfeed.TokenFile(folder / "ids.bin", LENGTH, dtype="uint16")}
    print(f"\n{len(text):,} documents, {text.lengths.sum():,} tokens; best-fit pads {packs[1].padding:.3%}")
    print("\n| Warm | Batch | Workers | Million tokens/s | Against `TokenFile` |\n|---|---|---|---|---|")
    for size, workers in itertools.product((BATCH_SIZE, 64), (0, WORKERS)):
        options: dict[str, Any] = {"shuffle": True, "num_workers": workers, "persistent_workers": workers > 0}
        named = {**datasets, "`Pack`": packs[0], "`Pack`, best-fit": packs[1]}
        rates = medians(
            {name: partial(rate, ringfeed.DataLoader(data, size, **options)) for name, data in named.items()},
            rounds,
        )
        for name, figure in rates.items():
            print(
                f"| {name} | {size} | {workers} | {figure:,.0f} | {figure / rates['`TokenFile`']:.2f} |",
                flush=True,
            )


def kilobytes(name: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return int(next(line for line in lines if line.startswith(name)).split()[1])


def memory(folder: Path, path: Path) -> str:
    """Tokenises, packs and reads one epoch, in a process of its own. The peak includes the mapped index."""
    tokenizer = gpt2()
    # The names are imported at their first use, which is not to count.
    _ = ringfeed.Text, ringfeed.Pack, ringfeed.DataLoader
    Path("/proc/self/clear_refs").write_text("5")
    before, started = kilobytes("VmRSS"), time.perf_counter()
    text = ringfeed.Text(path, tokenizer, storage=ringfeed.Storage(folder))
    seconds, pack = time.perf_counter() - started, ringfeed.Pack(text, LENGTH, "best-fit")
    epoch_seconds(lambda: ringfeed.DataLoader(pack, 64, sampler=pack.sampler(0)))
    return f"{len(pack):,} | {seconds:.1f} | {(kilobytes('VmHWM') - before) / 1e3:.0f}"


def start_and_resume(make_pack: Callable[[], Any]) -> str:
    def first_batch(state: Any) -> tuple[Any, Any, float]:
        started, pack = time.perf_counter(), make_pack()
        sampler = ringfeed.DistributedSampler[int](pack, seed=0)
        loader: Any = ringfeed.DataLoader(pack, BATCH_SIZE, sampler=sampler, num_workers=WORKERS)
        if state:
            loader.load_state_dict(state)
        next(batches := iter(loader))
        return loader, batches, time.perf_counter() - started

    loader, batches, first = first_batch(None)
    for _ in itertools.islice(batches, 10_000):
        pass
    return f"{len(loader.dataset):,} | {first:.2f} | {first_batch(loader.state_dict())[2]:.2f}"


def scale(folder: Path, path: Path) -> None:
    print("\n| Corpus | Rows | Seconds to tokenise | Peak MB above the start |\n|---|---|---|---|")
    for copies in (10, 100):
        with (large := folder / "large.jsonl").open("wb") as file:
            for _ in range(copies):
                with path.open("rb") as part:
                    shutil.copyfileobj(part, file)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            print(
                f"| {copies * MEGABYTES:,} MB | {pool.submit(memory, folder, large).result()} |", flush=True
            )
    with (sparse := folder / "sparse.bin").open("wb") as file:
        file.truncate(2 * LENGTH * 10**9)
    tokenizer = gpt2()
    packs = {
        "That `Text`, in rows of one token": lambda: ringfeed.Pack(
            ringfeed.Text(large, tokenizer, storage=ringfeed.Storage(folder)), 1
        ),
        "A sparse `TokenFile` of 4 TB": lambda: ringfeed.Pack(
            ringfeed.TokenFile(sparse, LENGTH, dtype="uint16"), LENGTH, end_token=END
        ),
    }
    print("\n| Data | Rows | Seconds to the first batch | Seconds to resume |\n|---|---|---|---|")
    for name, make_pack in packs.items():
        print(f"| {name} | {start_and_resume(make_pack)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--parts", nargs="+", choices=["cold", "warm", "scale"], default=["cold", "warm", "scale"]
    )
    parser.add_argument("--corpus", type=Path, help="JSON Lines of your own, of 40 MB")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=TARGET) as name:
        folder = Path(name)
        if (path := options.corpus) is None:
            write_corpus(path := folder / "corpus.jsonl")
        if "cold" in options.parts:
            cold(folder, path, options.rounds)
        if "warm" in options.parts:
            warm(folder, path, options.rounds)
        if "scale" in options.parts:
            scale(folder, path)


if __name__ == "__main__":
    main()
