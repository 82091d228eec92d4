"""Torchvision's data sets without their downloads, and comparisons of what Rust and the libraries make."""

import random

import numpy as np
import torch
import torchvision
from PIL import Image
from torchvision import transforms as v1

import ringfeed

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def next_draws():
    return (
        random.random(),
        np.random.rand(),
        torch.rand(()).item(),
        torch.randn((), dtype=torch.float64).item(),
    )


def in_memory(kind, transform, count=40, **attributes):
    """A data set of torchvision's with random images, laid out as that class keeps them."""
    rng, dataset = np.random.default_rng(count), object.__new__(kind)
    sets, labels = torchvision.datasets, rng.integers(10, size=count)

    def pixels(*shape):
        return rng.integers(256, size=(count, *shape), dtype=np.uint8)

    if issubclass(kind, sets.QMNIST):
        own = {"data": torch.from_numpy(pixels(28, 28)), "targets": torch.from_numpy(pixels(8)).long()}
    elif issubclass(kind, sets.MNIST):
        own = {"data": torch.from_numpy(pixels(28, 28)), "targets": torch.from_numpy(labels)}
    elif issubclass(kind, sets.USPS):
        own = {"data": pixels(16, 16), "targets": labels.tolist()}
    elif issubclass(kind, sets.CIFAR10):
        own = {"data": pixels(3, 32, 32).transpose(0, 2, 3, 1), "targets": labels.tolist()}
    elif issubclass(kind, sets.SVHN):
        own = {"data": pixels(32, 32, 3).transpose(0, 3, 1, 2), "labels": labels}
    else:
        own = {"data": pixels(3, 24, 24).transpose(0, 1, 3, 2), "labels": labels.astype(np.uint8)}
    vars(dataset).update(own, root=None, transform=transform, target_transform=None, **attributes)
    return dataset


def usual(side=32, library=v1):
    crop = [library.RandomResizedCrop(side), library.RandomHorizontalFlip()]
    return library.Compose([*crop, v1.ToTensor(), library.Normalize(MEAN, STD)])


def epoch(dataset, loader=ringfeed.DataLoader, batch_size=8, **options):
    """The batches of a seeded, shuffled epoch, and what the trainer's generators give afterwards."""
    seed_all(0)
    return [*loader(dataset, batch_size, shuffle=True, **options), next_draws()]


def leaves(value, path=""):
    if isinstance(value, dict | list | tuple):
        yield path, type(value)
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, f"{path}/{key}")
    else:
        yield path, value


def differences(ours, theirs):
    """Checks that two structures are alike, and returns the difference of each pair of images or arrays."""
    found = []
    for (path, mine), (other_path, other) in zip(leaves(ours), leaves(theirs), strict=True):
        assert path == other_path
        if isinstance(other, Image.Image):
            assert (type(mine), mine.mode) == (Image.Image, other.mode) or type(mine) is type(other), path
        else:
            assert type(mine) is type(other), path
        if isinstance(other, torch.Tensor) and other.ndim == 3 and len(other) == 3:
            assert torch.empty_like(mine).stride() == torch.empty_like(other).stride(), path
        if isinstance(other, Image.Image | torch.Tensor | np.ndarray):
            mine, other = np.asarray(mine), np.asarray(other)
            assert (mine.dtype, mine.shape) == (other.dtype, other.shape), path
            found.append(mine.astype(np.float64) - other)
        else:
            assert mine == other, path
    return found


def assert_same(ours, theirs):
    assert not any(difference.any() for difference in differences(ours, theirs))


def in_python(dataset):
    """The names of the steps that `explain` says run in Python, without the data set's own code."""
    steps = ringfeed.explain(dataset, 8).steps
    return [step.name for step in steps if step.runs_in == "Python" and step.name != "__getitem__"]


class Own(torch.utils.data.Dataset):
    def __init__(self, paths, transform):
        self.paths, self.transform, self.rng = paths, transform, np.random.default_rng(5)

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        image = Image.open(self.paths[index]).convert("RGB")
        return {"image": self.transform(image), "width": image.width, "noise": self.rng.random()}


class Views:
    def __init__(self, *transforms):
        self.transforms = transforms

    def __call__(self, image):
        return [transform(image) for transform in self.transforms]
