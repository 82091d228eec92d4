"""`ringfeed.ImageFolder` and `ringfeed.Images` in the place of torchvision's data sets."""

import os
import pickle
import random
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
import torchvision
from PIL import Image
from timm.data import create_transform
from torchvision import transforms as theirs
from torchvision.transforms import v2

import ringfeed
from helpers.loaders import assert_same, whole
from helpers.pictures import encoded, photo_folder, photograph, put
from ringfeed import transforms as ours

PHOTO = photograph(0, 60, 44)
FILE = encoded(PHOTO, "PNG")


class TwoViews:
    def __init__(self):
        self.view = theirs.Compose([theirs.RandomResizedCrop(16), theirs.ToTensor()])

    def __call__(self, picture):
        return [self.view(picture), self.view(picture)]


PIPELINES = {
    "timm, to evaluate": lambda: create_transform(32),
    "timm, to train": lambda: create_transform(32, is_training=True, auto_augment="rand-m9", re_prob=1),
    "timm, for its prefetcher": lambda: create_transform(32, use_prefetcher=True),
    "a preset": lambda: torchvision.models.ResNet18_Weights.DEFAULT.transforms(),
    "version 2": lambda: v2.Compose([v2.RandomRotation(30), v2.ToImage(), v2.ToDtype(torch.float, True)]),
    "a function among the steps": lambda: theirs.Compose(
        [theirs.Resize(20), lambda picture: picture.convert("YCbCr"), theirs.ToTensor()]
    ),
    "an array before ToTensor": lambda: theirs.Compose([np.array, theirs.ToTensor()]),
    "a wrapper": TwoViews,
    "ten crops": lambda: theirs.Compose(
        [theirs.TenCrop(8), theirs.Lambda(lambda crops: [theirs.ToTensor()(crop) for crop in crops])]
    ),
    "the functional API": lambda: lambda picture: theirs.functional.to_tensor(picture.rotate(5)),
    "one of its functions": lambda: theirs.Compose([theirs.Resize(20), theirs.functional.pil_to_tensor]),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_a_pipeline_that_was_written_for_pillow_gives_torchvisions_values(name):
    put("root/a/0.png", FILE)
    samples = []
    for module in (ringfeed, torchvision.datasets):
        torch.manual_seed(1), random.seed(1), np.random.seed(1)
        samples.append(module.ImageFolder("root", PIPELINES[name]())[0][0])
    torch.testing.assert_close(*samples, rtol=0, atol=0)


def to_tensor(image):
    return image.float()


def test_a_function_that_was_written_for_a_tensor_gets_one():
    put("root/a/0.png", FILE)
    own = ringfeed.ImageFolder("root", lambda image: to_tensor(image) / 255)
    by_pillow = [lambda image: theirs.functional.to_pil_image(image), theirs.ToTensor()]
    for dataset in (own, ringfeed.ImageFolder("root", by_pillow)):
        assert torch.equal(dataset[0][0], theirs.ToTensor()(PHOTO))


def test_ringfeeds_steps_and_steps_for_pillow_can_alternate():
    put("root/a/0.png", FILE)

    def steps(module):
        rotate = lambda picture: picture.rotate(10)  # noqa: E731
        return [module.CenterCrop(40), rotate, module.RandomVerticalFlip(1), rotate, theirs.PILToTensor()]

    assert torch.equal(ringfeed.ImageFolder("root", steps(ours))[0][0], theirs.Compose(steps(theirs))(PHOTO))


@pytest.mark.parametrize("mode", ["YCbCr", "HSV", "L", "P", "1", "RGBA", "CMYK", "I", "F"])
def test_to_tensor_keeps_a_pictures_own_bands(mode):
    picture = PHOTO.convert(mode)
    torch.testing.assert_close(ours.ToTensor()(picture), theirs.ToTensor()(picture).float())


@pytest.mark.parametrize(
    "steps",
    [
        [("Normalize", 0.5, 0.25), ("CenterCrop", 70)],
        [("Normalize", 0.5, 0.25), ("RandomCrop", (48, 64), 2), ("RandomHorizontalFlip", 1)],
        [("Normalize", 0.5, 0.25), ("CenterCrop", 64), ("Resize", 32), ("Normalize", 1, 2)],
        [("Normalize", (0.1, 0.5, 0.9), 0.25), ("Grayscale", 3)],
        [("RandomCrop", (48, 64), 2, False, 9)],
        [("CenterCrop", 70)],
    ],
)
def test_steps_after_scaling_give_torchvisions_values(steps):
    put("root/a/0.png", FILE)
    mine, expected = (
        [m.ToTensor()] + [getattr(m, name)(*rest) for name, *rest in steps] for m in (ours, theirs)
    )
    images, _ = whole(ringfeed.ImageFolder("root", mine))
    torch.testing.assert_close(images[0], theirs.Compose(expected)(PHOTO), rtol=0, atol=1e-4)


def both(**hooks):
    return [type("Own", (module.ImageFolder,), hooks) for module in (ringfeed, torchvision.datasets)]


def test_find_classes_chooses_the_folders_and_their_labels():
    def find_classes(self, directory):
        names = sorted(set(os.listdir(directory)) - {"3"}, key=int)
        return names, {name: int(name) // 2 for name in names}

    for number in range(12):
        put(f"root/{number}/deeper/a.png", encoded(Image.new("RGB", (4, 4), (number,) * 3), "PNG"))
    mine, expected = (kind(Path("root").resolve()) for kind in both(find_classes=find_classes))
    assert (mine.classes, mine.class_to_idx, mine.targets) == (
        expected.classes,
        expected.class_to_idx,
        expected.targets,
    )
    assert list(mine.samples) == expected.samples
    images, labels = whole(mine)
    assert len(labels) == 11 and torch.equal(images[:, 0, 0, 0] // 2, labels.byte())


def test_make_dataset_is_valid_file_and_allow_empty_are_obeyed():
    root = photo_folder().resolve()
    for kind in both(make_dataset=staticmethod(lambda root, **_: [(f"{root}/class-1/001.jpg", 7)])):
        assert list(kind(root).samples) == [(f"{root}/class-1/001.jpg", 7)]
    options = {"is_valid_file": lambda path: "class-1" not in path and path.endswith(("0.jpg", "2.jpg"))}
    for kind in both():
        with pytest.raises(FileNotFoundError, match="class-1"):
            kind(root, **options)
    mine, expected = (kind(root, **options, allow_empty=True) for kind in both())
    assert list(mine.samples) == expected.samples and mine.classes == expected.classes


def test_a_loader_is_obeyed_whenever_it_is_given():
    for number in range(4):
        Path(f"arrays/{number % 2}").mkdir(parents=True, exist_ok=True)
        np.save(f"arrays/{number % 2}/{number}.npy", np.full((2, 3, 1), number, "u1"))
    arguments = ("arrays", theirs.ToTensor(), None, np.load, lambda path: path.endswith(".npy"))
    mine, expected = (kind(*arguments) for kind in both())
    assert_same(whole(mine), torch.utils.data.default_collate(list(expected)))
    dataset = ringfeed.ImageFolder(photo_folder(), ours.CenterCrop(8))
    assert dataset.loader(dataset.samples[0][0]).mode == "RGB"
    dataset.loader = lambda path: Image.open(path).convert("L")
    assert whole(dataset)[0].shape == (24, 1, 8, 8)


def test_gifs_are_samples_if_they_are_asked_for_or_alone():
    put("root/a/0.gif", encoded(PHOTO, "GIF"))
    assert ringfeed.ImageFolder("root")[0][0].shape == (3, 44, 60)
    put("root/a/1.png", FILE)
    with pytest.warns(RuntimeWarning, match="0.gif are left out"):
        assert len(ringfeed.ImageFolder("root")) == len(torchvision.datasets.ImageFolder("root")) == 1
    assert len(ringfeed.ImageFolder("root", is_valid_file=bool)) == 2


def listed_files(count=4):
    for number in range(count):
        put(f"files/{number}.png", encoded(Image.new("RGB", (4, 4), (number,) * 3), "PNG"))
    return [f"{number}.png" for number in reversed(range(count))]


@pytest.mark.parametrize("column", [list, np.array, pa.array])
@pytest.mark.parametrize(
    ("labels", "expected", "classes"),
    [
        ([5, 1, 1, 0], torch.tensor([5, 1, 1, 0]), []),
        (["dog", "cat", "dog", "emu"], torch.tensor([1, 0, 1, 2]), ["cat", "dog", "emu"]),
        ([0.5, 1.5, 2.0, 3.0], torch.tensor([0.5, 1.5, 2, 3]).double(), []),
        ([[0, 1], [1, 1], [0, 0], [1, 0]], torch.tensor([[0, 1], [1, 1], [0, 0], [1, 0]]), []),
    ],
)
def test_images_come_in_the_order_of_a_table_with_its_labels(column, labels, expected, classes):
    dataset = ringfeed.Images(column(listed_files()), column(labels), ours.CenterCrop(2), root="files")
    images, found = whole(pickle.loads(pickle.dumps(dataset)))
    assert images[:, 0, 0, 0].tolist() == [3, 2, 1, 0] and images.shape == (4, 3, 2, 2)
    assert_same(found, expected)
    assert (dataset.classes, dataset.targets) == (classes, expected.tolist())


def test_images_need_no_labels_and_can_share_their_classes():
    paths = [f"files/{name}" for name in listed_files()]
    assert whole(ringfeed.Images(paths)).shape == (4, 3, 4, 4)
    assert ringfeed.Images(paths, list("ccaa"), classes=list("abc")).targets == [2, 2, 0, 0]


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        ([1, 2, 3], {}, "4 paths and 3 labels"),
        (["a", None, "b", "b"], {}, "row 1 is missing"),
        (["a", "b", float("nan"), "b"], {}, "row 2 is missing"),
        (np.array([1, 2, 3, np.nan]), {}, "row 3 is missing"),
        (list("abca"), {"classes": ["a", "b"]}, "'c' in row 2 is not among the classes"),
        (None, {"root": "elsewhere"}, "are the paths from another folder"),
    ],
)
def test_a_table_of_images_that_cannot_be_right_says_why(labels, options, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        ringfeed.Images(listed_files(), labels, **{"root": "files"} | options)


def test_a_state_is_refused_once_a_label_has_changed():
    def loader(labels):
        return ringfeed.DataLoader(ringfeed.Images(listed_files(), labels, root="files"), 2)

    next(iter(first := loader([0, 1, 2, 3])))
    state = first.state_dict()
    loader([0, 1, 2, 3]).load_state_dict(state)
    with pytest.raises(ValueError, match="changed"):
        loader([0, 1, 2, 2]).load_state_dict(state)
