"""Two whole training runs, each from one script, under PyTorch's loader and under ringfeed's."""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import everyday
import torch
from tokenizers import ByteLevelBPETokenizer
from torch import nn
from torchvision import datasets, transforms
from transformers import GPT2Config, GPT2LMHeadModel

import ringfeed

LOADERS: dict[str, Any] = {"PyTorch": torch.utils.data.DataLoader, "ringfeed": ringfeed.DataLoader}
WORKERS = 2
MakeLoader = Callable[..., Any]


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.body = nn.Sequential(convolution(width, width, 1), convolution(width, width, 1))

    def forward(self, images: torch.Tensor) -> Any:
        return images + self.body(images)


def convolution(inputs: int, outputs: int, stride: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()
    )


def resnet() -> Callable[[MakeLoader], float]:
    """Two epochs of Fashion-MNIST with crops and flips. The score is the accuracy on the test images."""
    root, plain = everyday.fashion().root, [transforms.ToTensor(), transforms.Normalize([0.286], [0.353])]
    augmenting = [transforms.RandomCrop(28, padding=2), transforms.RandomHorizontalFlip(), *plain]
    training = datasets.FashionMNIST(root, True, transforms.Compose(augmenting))
    testing = datasets.FashionMNIST(root, False, transforms.Compose(plain))
    stages = [
        layer
        for pair in [(1, 16), (16, 32), (32, 64)]
        for layer in (convolution(*pair, 2), Residual(pair[1]))
    ]
    model = nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))
    model = model.to(memory_format=torch.channels_last)

    def run(make_loader: MakeLoader) -> float:
        loader, optimizer = make_loader(training, 128, shuffle=True), torch.optim.AdamW(model.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, 2 * len(loader))
        for _ in range(2):
            for images, labels in loader:
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(images), labels).backward()
                optimizer.step()
                schedule.step()
        model.eval()
        with torch.no_grad():
            hits = sum(
                int((model(images).argmax(1) == labels).sum()) for images, labels in make_loader(testing, 500)
            )
        return hits / len(testing)

    return run


class Passages(torch.utils.data.Dataset[torch.Tensor]):
    """Tokenises a passage each time that it is read, and takes a random window of it."""

    def __init__(self, texts: list[str], tokenizer: Any) -> None:
        self.texts, self.tokenizer = texts, tokenizer

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, index: int) -> torch.Tensor:
        ids = self.tokenizer.encode(self.texts[index]).ids
        start = int(torch.randint(len(ids) - 63, ()))
        return torch.tensor(ids[start : start + 64])


def gpt2() -> Callable[[MakeLoader], float]:
    """One epoch of scikit-learn's source as raw text. The score is the loss on held-out passages."""
    files = sorted((Path(torch.__file__).parents[1] / "sklearn").rglob("*.py"))
    text = "".join(file.read_text() for file in files)
    passages = [text[start : start + 1500] for start in range(0, 1500 * 8400, 1500)]
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(passages[:1000], 1024, show_progress=False)
    training = Passages([own for number, own in enumerate(passages) if number % 21], tokenizer)
    testing = Passages(passages[::21], tokenizer)
    sizes: dict[str, Any] = {"vocab_size": 1024, "n_positions": 64, "n_embd": 96, "n_layer": 2, "n_head": 4}
    model: Any = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=None, eos_token_id=None))

    def run(make_loader: MakeLoader) -> float:
        optimizer = torch.optim.AdamW(model.parameters(), 0.003)
        for ids in make_loader(training, 16, shuffle=True):
            optimizer.zero_grad()
            model(ids, labels=ids).loss.backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            return statistics.fmean(float(model(ids, labels=ids).loss) for ids in make_loader(testing, 50))

    return run


JOBS = {"resnet": resnet, "gpt2": gpt2}


class Timed:
    """Adds up the processor time that the trainer spends inside its loaders."""

    seconds = 0.0

    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        started = time.thread_time()
        batches: Iterable[Any] = self.loader
        for batch in batches:
            Timed.seconds += time.thread_time() - started
            yield batch
            started = time.thread_time()
        Timed.seconds += time.thread_time() - started


def measure(job: str, loader: str, seed: int) -> dict[str, float]:
    def of_children() -> float:
        return sum(islice(resource.getrusage(resource.RUSAGE_CHILDREN), 2))

    torch.manual_seed(seed)
    run = JOBS[job]()
    started, own, children = time.perf_counter(), time.process_time(), of_children()
    score = run(
        lambda *arguments, **options: Timed(LOADERS[loader](*arguments, num_workers=WORKERS, **options))
    )
    seconds, own = time.perf_counter() - started, time.process_time() - own
    # The last workers count once they have ended.
    time.sleep(1)
    children = of_children() - children
    return {"seconds": seconds, "share": (children + Timed.seconds) / (children + own), "score": score}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--one", nargs=3, help="the job, the loader and the seed of a single run")
    options = parser.parse_args()
    if options.one:
        print(json.dumps(measure(options.one[0], options.one[1], int(options.one[2]))))
        return
    for job in JOBS:
        runs: dict[str, list[dict[str, float]]] = {loader: [] for loader in LOADERS}
        for seed in range(options.rounds):
            for loader, own in runs.items():
                printed = subprocess.check_output([sys.executable, __file__, "--one", job, loader, str(seed)])
                own.append(json.loads(printed))
        for loader, own in runs.items():
            seconds, share, score = (statistics.median(run[name] for run in own) for name in own[0])
            each = ", ".join(f"{run['score']:.3f}" for run in own)
            print(
                f"{job}, {loader}: {seconds:.1f} s, loader's share {share:.1%}, score {score:.3f} ({each})",
                flush=True,
            )


if __name__ == "__main__":
    main()
