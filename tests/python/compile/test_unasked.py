"""The data sets whose batches Rust makes without being asked. Every bit is the same as PyTorch's."""

import os
import signal

import datasets
import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset, random_split
from torch.utils.data import DataLoader as TorchLoader
from torchvision import datasets as sets
from torchvision import transforms as v1
from torchvision.transforms import v2

import ringfeed
from helpers.loaders import Made
from helpers.recipes import MEAN, STD, assert_same, epoch, in_memory, seed_all


def augmented(library=v1, side=32):
    ending = [v1.ToTensor()] if library is v1 else [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    steps = [library.RandomCrop(side, padding=4), library.RandomHorizontalFlip(), *ending]
    return library.Compose([*steps, library.Normalize([0.47], [0.25])])


def collate_in_python(samples):
    return torch.utils.data.default_collate(samples)


def cifar(transform=None, **options):
    return in_memory(sets.CIFAR10, transform or augmented(), **options)


def tensors(count=40):
    generator = torch.Generator().manual_seed(count)
    return TensorDataset(torch.randn(count, 5, generator=generator), torch.arange(count))


def table(kind="torch", count=40):
    rng = np.random.default_rng(0)
    features = {
        "input_ids": datasets.List(datasets.Value("int32")),
        "attention_mask": datasets.List(datasets.Value("int8"), length=6),
        "label": datasets.ClassLabel(3),
        "weight": datasets.Value("float64"),
        "flag": datasets.Value("bool"),
        "grid": datasets.Array2D((2, 3), "float32"),
    }
    values = [
        rng.integers(9999, size=(count, 6)),
        rng.integers(2, size=(count, 6)),
        rng.integers(3, size=count),
    ]
    values += [rng.random(count), rng.random(count) < 0.5, rng.random((count, 2, 3))]
    columns = {name: column.tolist() for name, column in zip(features, values, strict=True)}
    whole = datasets.Dataset.from_dict(columns, datasets.Features(features))
    return datasets.concatenate_datasets(
        [whole.select(range(13)), whole.select(range(13, count))]
    ).with_format(kind)


class Renamed(sets.CIFAR10):
    def extra_repr(self):
        return "a subclass that reads as its base does"


def with_strings():
    dataset = cifar()
    dataset.targets = [f"class {target}" for target in dataset.targets]
    return dataset


def with_fraction():
    dataset = in_memory(sets.USPS, v1.ToTensor())
    dataset.targets[7] = 2.7
    return dataset


RECOGNISED = {
    "tensors": tensors,
    "strided tensors": lambda: TensorDataset(
        torch.rand(40, 4, 5, 3).permute(0, 3, 1, 2),
        torch.rand(80)[::2].half(),
        torch.rand(1, 2).expand(40, 2) > 0.5,
        torch.zeros(40, 0),
    ),
    "MNIST": lambda: in_memory(
        sets.FashionMNIST, v1.Compose([v1.ToTensor(), v1.Normalize((0.286,), (0.353,))])
    ),
    "MNIST as bytes": lambda: in_memory(sets.MNIST, v1.PILToTensor()),
    "MNIST, larger and in colour": lambda: in_memory(
        sets.KMNIST, v1.Compose([v1.Resize(32), v1.Grayscale(3), v1.ToTensor(), v1.Normalize(MEAN, STD)])
    ),
    "QMNIST": lambda: in_memory(sets.QMNIST, augmented(), compat=True),
    "QMNIST with all labels": lambda: in_memory(sets.QMNIST, augmented(), compat=False),
    "USPS": lambda: in_memory(sets.USPS, augmented(side=16)),
    "CIFAR": cifar,
    "CIFAR with v2": lambda: in_memory(sets.CIFAR100, augmented(v2)),
    "CIFAR, erased": lambda: cifar(
        v1.Compose([v1.RandomResizedCrop(32), augmented(side=24), v1.RandomErasing()])
    ),
    "USPS with a fraction": with_fraction,
    "CIFAR with strings": with_strings,
    "SVHN": lambda: in_memory(sets.SVHN, v1.ToTensor()),
    "STL10": lambda: in_memory(sets.STL10, augmented(side=24)),
    "subclass": lambda: in_memory(Renamed, augmented()),
    "split": lambda: random_split(cifar(), [0.7, 0.3], torch.Generator().manual_seed(1))[0],
    "subsets": lambda: Subset(Subset(tensors(), torch.arange(39, 4, -1)), np.arange(3, 30)),
    "concatenation": lambda: ConcatDataset(
        [cifar(), Subset(cifar(augmented(v1), count=30), range(5, 25)) + cifar(v1.ToTensor())]
    ),
    "table": table,
    "table as NumPy": lambda: table("numpy"),
    "table, shuffled and narrowed": lambda: (
        table().shuffle(0).select(range(30)).with_format("torch", ["label", "input_ids"])
    ),
    "tables in turn": lambda: ConcatDataset([table(), table().shuffle(0)]),
    "NumPy tables in turn": lambda: ConcatDataset([table("numpy"), Subset(table("numpy"), range(9))]),
    "table with text": lambda: table().add_column(
        "text", ["row\0" if row == 7 else f"row {row}" for row in range(40)]
    ),
}


@pytest.mark.parametrize("name", RECOGNISED)
def test_a_recognised_data_set_gives_pytorchs_batches_and_draws(name):
    dataset = RECOGNISED[name]()
    explanation = ringfeed.explain(dataset, 2)
    assert explanation.batches_in_rust, explanation
    assert_same(epoch(dataset), epoch(dataset, TorchLoader))
    # Workers seed each batch in ringfeed's way, so there the peer is ringfeed's own plain path.
    assert_same(epoch(dataset, num_workers=2), epoch(dataset, num_workers=1, collate_fn=collate_in_python))


@pytest.mark.parametrize("workers", [0, 1])
def test_no_sample_is_read_in_python(workers, monkeypatch):
    def break_pillow(*_):
        monkeypatch.setattr(sets.cifar, "Image", None)

    batches = iter(ringfeed.DataLoader(cifar(count=200), 8, num_workers=workers, worker_init_fn=break_pillow))
    next(batches)
    break_pillow()
    assert len(list(batches)) == 24


class Doubled(sets.CIFAR10):
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return 2 * image, label


class Shifted(Subset):
    def __getitem__(self, index):
        return super().__getitem__(index - 1)

    def __getitems__(self, indices):
        return [self[index] for index in indices]


class Backwards(sets.CIFAR10):
    targets = property(lambda self: vars(self)["targets"][::-1])


class Always(v1.RandomHorizontalFlip):
    def forward(self, image):
        return v1.functional.hflip(image)


def hooked():
    step = v1.Normalize(MEAN, STD)
    step.register_forward_hook(lambda _, __, result: result + (torch.rand(()) < 0.01))
    return cifar(v1.Compose([v1.ToTensor(), step]))


def with_own_forward():
    step = v1.RandomHorizontalFlip(0)
    step.forward = v1.functional.vflip
    return cifar(v1.Compose([step, v1.ToTensor()]))


def with_target_transform():
    dataset = cifar()
    dataset.target_transform = lambda label: label + torch.rand(())
    return dataset


def with_gap():
    rows = [None if row == 17 else row for row in range(40)]
    return datasets.concatenate_datasets(
        [datasets.Dataset.from_dict({"x": rows[at : at + 4]}) for at in range(0, 40, 4)]
    ).with_format("torch")


NOT_RECOGNISED = {
    "own __getitem__": lambda: in_memory(Doubled, augmented()),
    "own subset": lambda: Shifted(tensors(), range(30)),
    "property": lambda: in_memory(Backwards, augmented()),
    "own step": lambda: cifar(v1.Compose([Always(), v1.ToTensor()])),
    "lambda": lambda: cifar(v1.Compose([v1.ToTensor(), lambda image: image.flatten()])),
    "hook": hooked,
    "own forward": with_own_forward,
    "target_transform": with_target_transform,
    "rounding": lambda: cifar(v1.Compose([v1.GaussianBlur(3), v1.ToTensor()])),
    "scaled tensor": lambda: cifar(v1.Compose([v1.ToTensor(), v1.Resize(20)])),
    "noise": lambda: cifar(v1.Compose([v1.ToTensor(), v1.RandomErasing(value="random")])),
    "bfloat16": lambda: TensorDataset(torch.rand(40, 2).bfloat16()),
    "mixed concatenation": lambda: ConcatDataset(
        [tensors(), Made(9, lambda index: (torch.ones(5), torch.tensor(index)))]
    ),
    "table with a transform": lambda: table().with_transform(
        lambda rows: {"label": [2 * label for label in rows["label"]]}
    ),
    "table with a dtype": lambda: table().with_format("torch", dtype=torch.float16),
}


@pytest.mark.parametrize("name", NOT_RECOGNISED)
def test_any_other_data_set_is_read_as_before(name):
    dataset = NOT_RECOGNISED[name]()
    torch.testing.assert_close(epoch(dataset), epoch(dataset, TorchLoader), rtol=0, atol=0)
    assert not ringfeed.explain(dataset, 2).batches_in_rust


def test_a_table_with_a_gap_is_read_as_before():
    for ours, theirs in zip(ringfeed.DataLoader(with_gap(), 6), TorchLoader(with_gap(), 6), strict=True):
        torch.testing.assert_close(ours, theirs, equal_nan=True, rtol=0, atol=0)


@pytest.mark.parametrize("target", ["class", "function"])
def test_a_patched_library_is_read_as_before(target, monkeypatch):
    if target == "class":
        monkeypatch.setattr(v1.RandomHorizontalFlip, "forward", Always.forward)
    else:
        monkeypatch.setattr(v1.functional, "hflip", v1.functional.vflip)
    assert_same(epoch(cifar()), epoch(cifar(), TorchLoader))


CHANGES = {
    "transform": lambda dataset: setattr(dataset, "transform", v1.PILToTensor()),
    "unknown transform": lambda dataset: dataset.transform.transforms.append(torch.neg),
    "probability": lambda dataset: setattr(dataset.transform.transforms[1], "p", 1),
    "mean": lambda dataset: dataset.transform.transforms[3].mean.__setitem__(0, 0.1),
    "targets": lambda dataset: setattr(dataset, "targets", np.arange(40)),
    "labels in place": lambda dataset: dataset.targets.reverse(),
    "data": lambda dataset: setattr(dataset, "data", 255 - dataset.data),
    "pixels in place": lambda dataset: dataset.data.fill(3),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_data_set_takes_effect_when_it_did_before(change):
    def run(loader, is_between_epochs, wrap=lambda dataset: dataset, **options):
        seed_all(0)
        dataset = cifar()
        batches = loader(wrap(dataset), 8, **options)
        found = list(batches) if is_between_epochs else [next(batches := iter(batches))]
        CHANGES[change](dataset)
        return [*found, *batches]

    assert_same(run(ringfeed.DataLoader, False), run(TorchLoader, False))
    workers = {"num_workers": 1, "persistent_workers": True}
    in_python = run(
        ringfeed.DataLoader,
        True,
        collate_fn=collate_in_python,
        **workers,
    )
    assert_same(run(ringfeed.DataLoader, True, **workers), in_python)


def test_a_tensor_can_still_grow_or_move_while_a_loader_reads_it():
    values = torch.arange(8.0)
    batches = iter(ringfeed.DataLoader(TensorDataset(values), 2))
    next(batches)
    values.resize_(1_000_000).fill_(7)
    assert next(batches)[0].tolist() == [7, 7]
    values.share_memory_().fill_(9)
    assert next(batches)[0].tolist() == [9, 9]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "batch",
    [
        [-1, 3],
        np.array([4, 2]),
        torch.tensor([5, 6]),
        [True, True],
        [torch.tensor([1]), torch.tensor([2])],
        (np.int32(7),),
    ],
    ids=str,
)
def test_any_kind_of_index_means_what_it_meant(batch, workers):
    for dataset in tensors(), Subset(tensors(), np.arange(40)[::-1].copy()):
        assert_same(
            list(ringfeed.DataLoader(dataset, batch_sampler=[batch], num_workers=workers)),
            list(TorchLoader(dataset, batch_sampler=[batch])),
        )


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("make", [tensors, cifar, table])
def test_a_bad_index_is_named_or_skipped(make, workers):
    options = {"batch_sampler": [[0, 1], [2, 77, 3]], "num_workers": workers}
    with pytest.raises(IndexError, match="sample 77"):
        list(ringfeed.DataLoader(make(), **options))
    loader = ringfeed.DataLoader(make(), on_error="skip", **options)
    with pytest.warns(match="sample 77"):
        last = list(loader)[-1]
    assert len(last["label"] if isinstance(last, dict) else last[0]) == 2
    assert loader.stats().skipped == ("sample 77",)


def test_ragged_rows_give_pytorchs_error():
    ragged = datasets.Dataset.from_dict({"ids": [[1, 2], [3], [4, 5]]}).with_format("torch")
    with pytest.raises(RuntimeError, match="equal size"):
        list(ringfeed.DataLoader(ragged, 3))


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_kills_and_a_resume_change_no_batch(context):
    dataset, options = cifar(count=200), {"shuffle": True, "num_workers": 1 if context == "spawn" else 2}
    expected = epoch(dataset, num_workers=1)[:-1]
    seed_all(0)
    loader = ringfeed.DataLoader(dataset, 8, multiprocessing_context=context, **options)
    batches = iter(loader)
    found = [next(batches) for _ in range(3)]
    if context == "fork":
        os.kill(loader.stats().workers[0].pid, signal.SIGKILL)
    found += [next(batches) for _ in range(9)]
    resumed = ringfeed.DataLoader(dataset, 8, **options)
    resumed.load_state_dict(loader.state_dict())
    assert_same([*found, *resumed], expected)
    assert resumed.stats().slowest[0].name.startswith("sample ")
