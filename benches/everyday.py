"""The data sets of `unchanged.py`, written as their users write them. Their files are made on first use."""

import gzip
import os
import pickle
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")

import datasets
import numpy as np
import torch
from common import FASHION, TARGET
from photographs import FOLDER, MEAN, STD, make_folder, originals
from PIL import Image
from timm.data.dataset import ImageDataset
from timm.data.transforms_factory import create_transform
from torch.utils.data import Dataset, TensorDataset
from torchvision import transforms
from torchvision.datasets import CIFAR10, FashionMNIST, ImageFolder
from torchvision.transforms import v2

SAMPLES = 50_000


def written(name: str, write: Callable[[Path], None]) -> Path:
    """A folder that `write` has filled. An interrupted run leaves none that is half full."""
    root = TARGET / "everyday" / name
    if not root.exists():
        root.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=root.parent) as scratch:
            write(Path(scratch, name))
            Path(scratch, name).rename(root)
    return root


def write_fashion(root: Path) -> None:
    raw = root / "FashionMNIST" / "raw"
    raw.mkdir(parents=True)
    for file in FASHION.glob("*.gz"):
        (raw / file.stem).write_bytes(gzip.decompress(file.read_bytes()))


def fashion() -> Any:
    steps = [transforms.ToTensor(), transforms.Normalize((0.286,), (0.353,))]
    return FashionMNIST(written("fashion", write_fashion), transform=transforms.Compose(steps))


def write_cifar(root: Path) -> None:
    """CIFAR-10's training files, with parts of photographs for images."""
    base = root / CIFAR10.base_folder
    base.mkdir(parents=True)
    arrays = [np.asarray(Image.fromarray(array).reduce(4)).transpose(2, 0, 1) for array in originals()]
    draw, count = np.random.default_rng(0), SAMPLES // len(CIFAR10.train_list)

    def part(number: int) -> Any:
        array = arrays[number % len(arrays)]
        top, left = (draw.integers(side - 31) for side in array.shape[1:])
        return array[:, top : top + 32, left : left + 32].ravel()

    for name, _ in CIFAR10.train_list:
        images, labels = np.stack([part(number) for number in range(count)]), draw.integers(10, size=count)
        (base / name).write_bytes(pickle.dumps({"data": images, "labels": labels.tolist()}))
    (base / CIFAR10.meta["filename"]).write_bytes(pickle.dumps({"label_names": list("0123456789")}))


def cifar() -> Any:
    steps = [transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip(), *normalised()]
    root, unchecked = written("cifar", write_cifar), [(name, None) for name, _ in CIFAR10.train_list]
    # The files do not have the real ones' digests.
    with mock.patch.multiple(CIFAR10, train_list=unchecked, test_list=[], meta=CIFAR10.meta | {"md5": None}):
        return CIFAR10(root, transform=transforms.Compose(steps))


def tensors() -> Any:
    return TensorDataset(torch.randn(SAMPLES, 100), torch.randint(10, (SAMPLES,)))


def write_tokens(root: Path) -> None:
    """Padded sequences, in the types in which `datasets` stores a tokenizer's output."""
    draw = np.random.default_rng(0)
    mask = (np.arange(256) < draw.integers(32, 257, (SAMPLES, 1))).astype(np.int8)
    ids = draw.integers(1, 30_000, mask.shape, np.int32) * mask
    datasets.disable_progress_bars()
    datasets.Dataset.from_dict({"input_ids": ids, "attention_mask": mask}).save_to_disk(root)


def tokens() -> Any:
    return datasets.load_from_disk(written("tokens", write_tokens), keep_in_memory=False).with_format("torch")


def normalised() -> list[Any]:
    return [transforms.ToTensor(), transforms.Normalize(MEAN, STD)]


def cropped(side: int, *steps: Any) -> Any:
    """A random resized crop and a flip, then `steps`, then the conversion to normalised floats."""
    first = transforms.RandomResizedCrop(side), transforms.RandomHorizontalFlip()
    return transforms.Compose([*first, *steps, *normalised()])


def folder() -> Any:
    make_folder()
    return ImageFolder(FOLDER, cropped(224))


def reference_recipe() -> Any:
    """The recipe with which torchvision trains its own classifiers."""
    make_folder()
    steps = [
        v2.RandomResizedCrop(176),
        v2.RandomHorizontalFlip(),
        v2.TrivialAugmentWide(interpolation=v2.InterpolationMode.BILINEAR),
        v2.PILToTensor(),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize(MEAN, STD),
        v2.RandomErasing(0.1),
        v2.ToPureTensor(),
    ]
    return ImageFolder(FOLDER, v2.Compose(steps))


def timm_recipe() -> Any:
    make_folder()
    transform = create_transform(
        224,
        is_training=True,
        auto_augment="rand-m9-mstd0.5-inc1",
        interpolation="bicubic",
        re_prob=0.25,
        re_mode="pixel",
    )
    return ImageDataset(str(FOLDER), transform=transform)


def simclr() -> Any:
    make_folder()
    jitter = transforms.RandomApply([transforms.ColorJitter(0.8, 0.8, 0.8, 0.2)], 0.8)
    steps = jitter, transforms.RandomGrayscale(0.2), transforms.GaussianBlur(23)
    return ImageFolder(FOLDER, cropped(224, *steps))


class SixViews(Dataset[tuple[list[torch.Tensor], int]]):
    """Two large and four small crops of each image, as self-supervised methods take."""

    def __init__(self) -> None:
        make_folder()
        self.paths = sorted(map(str, FOLDER.glob("*/*")))
        self.views = [cropped(224)] * 2 + [cropped(96)] * 4

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[list[torch.Tensor], int]:
        image = Image.open(self.paths[index]).convert("RGB")
        return [view(image) for view in self.views], index


class Arrays:
    """A class with nothing in it that `compile` recognises."""

    def __init__(self) -> None:
        draw = np.random.default_rng(0)
        self.features, self.labels = draw.random((SAMPLES, 100), np.float32), draw.integers(10, size=SAMPLES)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        return self.features[index], self.labels[index]
