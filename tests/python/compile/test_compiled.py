"""`ringfeed.compile` on whole data sets: the libraries' and the user's own."""

import copy
import gc
import io
import pickle
import time
import weakref
from pathlib import Path

import datasets
import numpy as np
import pytest
import timm.data
import torch
from PIL import Image
from sklearn.datasets import load_digits
from torch.utils.data import ConcatDataset, Subset, default_collate, random_split
from torch.utils.data import DataLoader as TorchLoader
from torchvision import datasets as sets
from torchvision import transforms as v1
from torchvision.transforms import v2

import ringfeed
from helpers.faults import first_time, kill_workers, segfault
from helpers.loaders import Made, Streamed
from helpers.pictures import encoded, photo_folder, put
from helpers.recipes import Own, Views, assert_same, epoch, in_memory, in_python, seed_all, usual


@pytest.fixture
def paths():
    return sorted(photo_folder().glob("*/*"))


class WithPath(sets.ImageFolder):
    def __getitem__(self, index):
        return *super().__getitem__(index), self.samples[index][0]


def pets(paths):
    dataset = object.__new__(sets.OxfordIIITPet)
    transforms = sets.vision.StandardTransform(usual())
    vars(dataset).update(
        _images=paths, _labels=range(len(paths)), _target_types=["category"], transforms=transforms
    )
    return dataset


def hub(paths, *, as_bytes=True):
    images = [{"bytes": path.read_bytes(), "path": None} if as_bytes else str(path) for path in paths]
    return datasets.Dataset.from_dict({"image": images, "label": range(len(paths))}).cast_column(
        "image", datasets.Image()
    )


def transformed(table):
    recipe = usual()
    return table.with_transform(
        lambda rows: {
            "pixels": [recipe(image.convert("RGB")) for image in rows["image"]],
            "label": rows["label"],
        }
    )


def changed():
    dataset = sets.ImageFolder("photos")
    dataset.samples, dataset.transform = [(Path(path), 7.5) for path, _ in dataset.samples[3:]], usual(24)
    return dataset


RECIPE = usual()
DATASETS = {
    "ImageFolder": lambda _: sets.ImageFolder("photos", usual()),
    "ImageFolder with v2": lambda _: sets.ImageFolder(
        "photos", v2.Compose([v2.TrivialAugmentWide(), usual(24, v2), v2.RandomErasing()])
    ),
    "ImageFolder, changed": lambda _: changed(),
    "ImageFolder with a target_transform": lambda _: sets.ImageFolder(
        "photos", usual(), lambda label: label + torch.rand(())
    ),
    "DatasetFolder": lambda _: sets.DatasetFolder("photos", Image.open, (".jpg",), usual()),
    "subclass": lambda _: WithPath("photos", usual()),
    "split": lambda _: random_split(
        sets.ImageFolder("photos", usual()), [16, 8], torch.Generator().manual_seed(1)
    )[0],
    "concatenation": lambda paths: ConcatDataset([sets.ImageFolder("photos", usual()), pets(paths)]),
    "CIFAR": lambda _: in_memory(sets.CIFAR10, v1.Compose([v1.AutoAugment(), usual()])),
    "OxfordIIITPet": pets,
    "timm": lambda _: timm.data.ImageDataset(
        "photos", transform=timm.data.create_transform(32, is_training=True)
    ),
    "own": lambda paths: Own(paths, usual()),
    "own with views": lambda paths: Own(paths, Views(usual(), usual(), usual(16))),
    "own with a global": lambda paths: Made(24, lambda index: RECIPE(Image.open(paths[index]))),
    "own with new steps": lambda paths: Made(
        24, lambda index: usual(20)(Image.open(io.BytesIO(paths[index].read_bytes())).convert(mode="RGB"))
    ),
    "table": lambda paths: transformed(hub(paths)),
    "table of paths": lambda paths: transformed(hub(paths, as_bytes=False)),
    "table as tensors": lambda paths: hub(paths).with_format("torch"),
}


@pytest.mark.parametrize("name", DATASETS)
def test_a_compiled_data_set_gives_the_same_batches_from_rust(name, paths):
    def make():
        return DATASETS[name](paths)

    assert_same(epoch(ringfeed.compile(make())), epoch(make(), TorchLoader))
    assert_same(epoch(ringfeed.compile(make()), TorchLoader), epoch(make(), TorchLoader))
    assert_same(epoch(ringfeed.compile(make()), num_workers=2), epoch(make(), num_workers=1))
    assert not in_python(ringfeed.compile(make()))
    assert "Rust" in {step.runs_in for step in ringfeed.explain(ringfeed.compile(make()), 2).steps}


@pytest.mark.parametrize("name", ["ImageFolder", "own with views", "timm", "table"])
def test_pillow_decodes_nothing(name, paths, monkeypatch):
    dataset = ringfeed.compile(DATASETS[name](paths))
    monkeypatch.setattr(Image.core, "jpeg_decoder", None)
    assert len(epoch(dataset)) == 4


def test_compiled_parts_keep_their_speed_and_draws_inside_other_data_sets(paths):
    def make(wrap):
        folder = wrap(sets.ImageFolder("photos", usual()))
        return Subset(folder, range(9)) + folder, Subset(wrap(Own(paths, usual())), range(9))

    for ours, theirs in zip(make(ringfeed.compile), make(lambda dataset: dataset), strict=True):
        assert_same(epoch(ours, num_workers=1), epoch(theirs, num_workers=1))
        assert (in_python(ours), "RandomResizedCrop" in in_python(theirs)) == ([], True)


def test_a_compiled_data_set_behaves_as_the_one_given_and_leaves_it_unchanged(paths):
    plain = sets.ImageFolder("photos", v1.Resize(8))
    stored, compiled = pickle.dumps(plain), ringfeed.compile(plain)
    assert [type(image) for image, _ in compiled] == [Image.Image] * 24
    assert pickle.dumps(plain) == stored
    assert isinstance(compiled, sets.ImageFolder)
    assert (len(compiled), compiled.classes, len(compiled + plain)) == (24, plain.classes, 48)
    assert ringfeed.compile(compiled) is compiled
    for twin in copy.copy(compiled), copy.deepcopy(compiled), pickle.loads(pickle.dumps(compiled)):
        twin.transform = usual()
        assert ringfeed.explain(twin, 1).batches_in_rust
    assert compiled[0][0].size == (10, 8)
    compiled.transform = v1.Resize((5, 5))
    assert compiled[0][0].size == (5, 5)
    plain.transform.size = (6, 6)
    assert compiled[0][0].size == (6, 6)


def test_a_compiled_data_set_is_freed_even_if_its_steps_refer_to_it(paths):
    plain = Own(paths, None)
    plain.transform = v1.Compose([usual(), lambda image, own=plain: image])
    epoch(ringfeed.compile(plain), TorchLoader), epoch(ringfeed.compile(plain))
    reference = weakref.ref(plain)
    del plain
    gc.collect()
    assert reference() is None


def test_what_a_compiled_tables_methods_give_is_compiled_too(paths, monkeypatch):
    table = transformed(ringfeed.compile(hub(paths)).select(range(9)).shuffle(0))
    monkeypatch.setattr(Image.core, "jpeg_decoder", None)
    assert len(list(table)) == len(epoch(table, batch_size=1)) - 1 == 9
    with pytest.raises(TypeError, match="wrap the data set first"):
        sets.wrap_dataset_for_transforms_v2(ringfeed.compile(sets.ImageFolder("photos")))


def test_anything_can_be_compiled():
    stream = Streamed(lambda: range(3))
    assert ringfeed.compile(stream) is stream
    for dataset in range(9), list("abcdefghi"), Made(9, float), np.arange(9):
        assert_same(epoch(ringfeed.compile(dataset)), epoch(dataset, TorchLoader))
    native = ringfeed.ImageFolder(
        photo_folder(), [ringfeed.transforms.RandomCrop(30), v1.ColorJitter(0.3), v1.ToTensor()]
    )
    assert_same(epoch(ringfeed.compile(native), num_workers=1), epoch(native, num_workers=1))


def crashing_once(samples):
    if first_time("crashed"):
        segfault()
    return default_collate(samples)


@pytest.mark.parametrize("collate_fn", [default_collate, crashing_once])
def test_kills_change_no_batch_and_a_state_moves_between_plain_and_compiled(collate_fn):
    # A window that has grown could hold all the batches that are left when the workers are killed.
    options = {"shuffle": True, "num_workers": 2, "prefetch_factor": 2}
    plain = sets.ImageFolder(photo_folder(count=60), usual())
    expected = epoch(plain, batch_size=2, num_workers=1)[:-1]
    seed_all(0)
    loader = ringfeed.DataLoader(plain, 2, **options)
    batches = iter(loader)
    found = [next(batches) for _ in range(3)]
    resumed = ringfeed.DataLoader(ringfeed.compile(plain), 2, collate_fn=collate_fn, **options)
    resumed.load_state_dict(loader.state_dict())
    batches = iter(resumed)
    found += [next(batches) for _ in range(8)]
    kill_workers(resumed)
    assert_same([*found, *batches], expected)
    assert resumed.stats().restarts >= 2


def test_persistent_workers_follow_a_new_transform(paths):
    compiled = ringfeed.compile(sets.ImageFolder("photos", usual()))
    loader = ringfeed.DataLoader(compiled, 8, num_workers=1, persistent_workers=True)
    sides = [next(iter(loader))[0].shape[-1]]
    compiled.transform.transforms[0].size = (20, 20)
    sides.append(next(iter(loader))[0].shape[-1])
    compiled.transform = usual(12)
    assert [*sides, next(iter(loader))[0].shape[-1]] == [32, 20, 12]


def test_stats_suggest_compile_only_where_it_would_help(paths):
    def advice(dataset, step_seconds=0):
        loader = ringfeed.DataLoader(dataset, 6)
        for _ in loader:
            time.sleep(step_seconds)
        return loader.stats()

    folder = sets.ImageFolder("photos", usual())
    for dataset in folder, Own(paths, usual()):
        assert "ringfeed.compile" in str(advice(dataset))
    assert advice(ringfeed.compile(folder)).advice is None
    assert advice(in_memory(sets.CIFAR10, v1.ToTensor())).advice is None
    assert advice(Made(24, lambda index: time.sleep(0.001) or index)).advice is None
    stats = advice(folder, 0.3)
    assert (stats.advice is None) == (stats.bottleneck == "model")


def test_explain_names_each_step_with_its_reason_and_share(paths):
    def slow(image):
        time.sleep(0.05)
        return image

    plain = sets.ImageFolder("photos", v1.Compose([v1.RandomResizedCrop(32), slow, v1.ToTensor()]))
    seed_all(0)
    state, explanation = torch.get_rng_state(), ringfeed.explain(ringfeed.compile(plain), 4)
    assert torch.equal(state, torch.get_rng_state())
    assert [step[:2] for step in explanation.steps] == [
        ("__getitem__", "Python"),
        ("decoding", "Rust"),
        ("RandomResizedCrop", "Rust"),
        ("slow", "Python"),
        ("ToTensor", "Rust"),
    ]
    assert max(explanation.steps, key=lambda step: step.share).name == "slow"
    assert sum(step.share for step in explanation.steps) == pytest.approx(1)
    assert "a step of its transform runs in Python" in str(explanation)
    assert "of the time, because Rust has no such step" in str(explanation)
    assert str(ringfeed.explain(plain, 1)).count("because the data set is not compiled") == 3
    for steps in [v1.ToTensor(), v1.ColorJitter(0.3)], [v1.Resize(8)]:
        plain.transform = v1.Compose(steps)
        assert not ringfeed.explain(ringfeed.compile(plain), 1).batches_in_rust


def test_a_network_learns_as_well_from_compiled_data():
    digits = load_digits()
    for number, (pixels, label) in enumerate(zip(digits.images[:900], digits.target, strict=False)):
        picture = Image.fromarray((pixels * 15).astype(np.uint8)).resize((32, 32)).convert("RGB")
        put(f"{'train' if number % 3 else 'test'}/{label}/{number}.jpg", encoded(picture))
    changes = [v1.RandomResizedCrop(12, (0.8, 1)), v1.RandomRotation(8, v1.InterpolationMode.BILINEAR)]
    changes += [v1.ColorJitter(0.2, 0.2), v1.GaussianBlur(3, (0.1, 0.5)), v1.ToTensor()]
    images, labels = next(
        iter(TorchLoader(sets.ImageFolder("test", v1.Compose([v1.Resize(12), v1.ToTensor()])), 300))
    )

    def accuracy(dataset):
        seed_all(0)
        model = torch.nn.Sequential(
            torch.nn.Flatten(), torch.nn.Linear(432, 32), torch.nn.ReLU(), torch.nn.Linear(32, 10)
        )
        optimizer = torch.optim.Adam(model.parameters(), 0.005)
        for _ in range(5):
            for batch, targets in ringfeed.DataLoader(dataset, 20, shuffle=True):
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(batch - 0.3), targets).backward()
                optimizer.step()
        return (model(images - 0.3).argmax(1) == labels).float().mean().item()

    train = sets.ImageFolder("train", v1.Compose(changes))
    plain = accuracy(train)
    assert plain > 0.85
    assert accuracy(ringfeed.compile(train)) == pytest.approx(plain, abs=0.02)
