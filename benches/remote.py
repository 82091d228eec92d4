"""Tar shards behind a slow server, beside a local disk and WebDataset; and the stored index."""

import contextlib
import io
import os
import shutil
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import photographs
import torch
import webdataset
from common import TARGET, medians
from torchvision import transforms

import ringfeed
from ringfeed.transforms import CenterCrop, Resize

SHARDS, PER_SHARD, DELAY, ROUNDS = 8, 1024, 0.03, 7
NAMES = f"train-{{0..{SHARDS - 1}}}.tar"
OPTIONS: dict[str, Any] = {"batch_size": 64, "num_workers": 2}


def write_shard(path: Path, members: Iterable[tuple[str, bytes]]) -> None:
    with tarfile.open(path, "w", format=tarfile.GNU_FORMAT) as shard:
        for name, content in members:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            shard.addfile(member, io.BytesIO(content))


def write_photographs(folder: Path) -> None:
    photographs.make_folder()
    files = sorted(photographs.FOLDER.glob("*/*"))

    def members(numbers: range) -> Iterator[tuple[str, bytes]]:
        for number in numbers:
            yield f"{number:06}.jpg", files[number % len(files)].read_bytes()
            yield f"{number:06}.cls", b"%d" % (number % 16)

    for shard in range(SHARDS):
        write_shard(folder / f"train-{shard}.tar", members(range(shard * PER_SHARD, (shard + 1) * PER_SHARD)))


@contextlib.contextmanager
def serving(folder: Path) -> Iterator[str]:
    command = [sys.executable, str(Path(__file__).with_name("slow_server.py")), str(folder), str(DELAY)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout
            yield f"http://127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.kill()


def lazily(loader: Iterable[Any]) -> Iterator[Any]:
    """Starts the workers only when the first batch is asked for."""
    yield from loader


def epochs(folder: Path, url: str) -> None:
    data_bytes = sum(file.stat().st_size for file in folder.glob("*.tar"))
    fetched, opening, alone = (dict[str, list[float]]() for _ in range(3))

    def sent() -> int:
        return int(urllib.request.urlopen(f"{url}/sent").headers["Sent"])

    def measure(name: str, opened: Callable[[], Iterable[Any]], is_cold: bool = False) -> Callable[[], float]:
        def rate() -> float:
            if is_cold:
                shutil.rmtree(folder / name, ignore_errors=True)
            # No method pays for writing out what an earlier one has cached.
            os.sync()
            before, start = sent(), time.perf_counter()
            labels = opened()
            opening.setdefault(name, []).append(time.perf_counter() - start)
            assert sum(map(len, labels)) == SHARDS * PER_SHARD
            seconds = time.perf_counter() - start
            fetched.setdefault(name, []).append((sent() - before) / data_bytes)
            alone.setdefault(name, []).append(seconds - opening[name][-1])
            return SHARDS * PER_SHARD / seconds

        return rate

    def ours(root: str, cache: str, limit: float | None = None) -> Callable[[], Iterable[Any]]:
        def labels() -> Iterable[Any]:
            storage = ringfeed.Storage(folder / cache, limit)
            data = ringfeed.TarShards(f"{root}/{NAMES}", [Resize(256), CenterCrop(224)], storage=storage)
            sampler: Any = ringfeed.ShardSampler(data, shards=2) if limit else None
            loader: Iterable[Any] = ringfeed.DataLoader(data, shuffle=not limit, sampler=sampler, **OPTIONS)
            return (batch["label"] for batch in lazily(loader))

        return labels

    def theirs() -> Iterable[Any]:
        steps = transforms.Compose(
            [transforms.Resize(256), transforms.CenterCrop(224), transforms.PILToTensor()]
        )
        data = webdataset.WebDataset(f"{url}/{NAMES}", shardshuffle=SHARDS).shuffle(256).decode("pil")
        pairs = data.to_tuple("jpg", "cls").map_tuple(steps, None)
        return (labels for _, labels in lazily(torch.utils.data.DataLoader(pairs, **OPTIONS)))

    rates = medians(
        {
            "local": measure("local", ours(str(folder), "local")),
            "cold": measure("cold", ours(url, "cold"), is_cold=True),
            "warm": measure("warm", ours(url, "warm")),
            "small cache": measure("small cache", ours(url, "small", data_bytes * 0.4)),
            "WebDataset": measure("WebDataset", theirs),
        },
        ROUNDS,
    )
    print(f"{SHARDS} shards, {data_bytes / 1e6:.0f} MB; an epoch with its opening")
    for name, rate in rates.items():
        ratios = f"{rate / rates['local']:.2f} of local, {rate / rates['WebDataset']:.1f}× WebDataset"
        share = statistics.median(fetched[name][1:])
        print(f"  {name:12}{rate:6.0f} images/s, {ratios}, {share:.3f} of the bytes")
        ratio = statistics.median(alone["local"][1:]) / statistics.median(alone[name][1:])
        print(
            f"{'':14}opened in {statistics.median(opening[name][1:]):.3f} s; after that, {ratio:.2f} of local"
        )


def starts(folder: Path) -> None:
    """1,000 shards of 1,000 samples. Each start is in a new process, after its imports."""
    for shard in range(1000):
        names = (f"{shard:04}{number:04}.{end}" for number in range(1000) for end in ("txt", "cls"))
        write_shard(folder / f"small-{shard:03}.tar", ((name, b"1") for name in names))
    source = f"""if True:
        import time, ringfeed
        from ringfeed import TarShards
        def own_memory():
            return int(open("/proc/self/status").read().split("RssAnon:")[1].split()[0])
        before, start = own_memory(), time.perf_counter()
        data = TarShards("{folder}/small-{{000..999}}.tar", storage=ringfeed.Storage("{folder}/index"))
        assert len(data) == 1_000_000 and data[999_999]["label"] == 1
        print(f"{{time.perf_counter() - start:.3f}} s, {{(own_memory() - before) / 1e3:.1f}} MB more memory")
    """
    for name in ("first", "second", "third"):
        done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, check=True)
        print(f"the {name} start over a million samples: {done.stdout.strip()}")


def main() -> None:
    os.environ["no_proxy"] = "127.0.0.1"
    with tempfile.TemporaryDirectory(dir=TARGET) as name:
        if "starts" not in sys.argv:
            write_photographs(folder := Path(name))
            with serving(folder) as url:
                epochs(folder, url)
        if "epochs" not in sys.argv:
            starts(Path(name))


if __name__ == "__main__":
    main()
