"""Masks, depth maps and boxes beside a photo, against Pillow and torchvision."""

import io
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from torchvision import transforms as theirs
from torchvision import tv_tensors
from torchvision.transforms import v2

import ringfeed
from helpers.loaders import whole
from helpers.pictures import encoded, write_shard
from ringfeed import transforms as ours

HEIGHT, WIDTH, BOX = 40, 54, [10, 8, 30, 28]
CLASSES = np.random.default_rng(0).choice(np.uint8([3, 20, 255]), (HEIGHT, WIDTH))
INSIDE = np.zeros((HEIGHT, WIDTH), "u1")
INSIDE[8:28, 10:30] = 7
PHOTO = Image.fromarray(np.dstack([INSIDE * 36, 0 * INSIDE, 0 * INSIDE]))


def stored(value):
    if isinstance(value, Image.Image):
        return encoded(value, "PNG")
    np.save(file := io.BytesIO(), value)
    return file.getvalue()


def shard(transform=None, *, photo=PHOTO, columns=None, roles=None, layout="CHW", **members):
    names = {
        name: f"a.{name}.{'png' if hasattr(value, 'mode') else 'npy'}" for name, value in members.items()
    }
    files = [("a.png", stored(photo)), *((names[name], stored(value)) for name, value in members.items())]
    return ringfeed.TarShards(
        write_shard("0.tar", files), transform, columns=columns, roles=roles, layout=layout
    )


def with_palette(values):
    picture = Image.fromarray(values).convert("P")
    picture.putpalette(list(range(256)) * 3)
    return picture


@pytest.mark.parametrize("layout", ["CHW", "HWC"])
@pytest.mark.parametrize("size", [(32, 32), (77, 13), (HEIGHT, WIDTH)])
def test_a_mask_keeps_its_values_and_is_scaled_as_by_pillows_nearest_neighbour(size, layout):
    masks = {
        "a": Image.fromarray(CLASSES),
        "b": with_palette(CLASSES),
        "c": Image.fromarray(CLASSES * np.uint16(200)),
    }
    steps = [ours.Resize(size), ours.Grayscale(), ours.Normalize(0.5, 0.25)]
    batch = whole(shard(steps, layout=layout, **masks))
    assert batch["image"].dtype == torch.float32
    for name, picture in masks.items():
        expected = np.asarray(picture.resize(size[::-1], Image.NEAREST))
        found = batch[name][0].numpy()
        assert found.dtype == expected.dtype
        assert np.array_equal(found, expected[None] if layout == "CHW" else expected[..., None])


def test_what_is_a_mask_follows_from_the_other_images_the_name_or_the_role():
    grey, colours = Image.fromarray(CLASSES), with_palette(CLASSES).convert("RGB")

    def values(name, **options):
        found = shard(ours.Resize(25), **options)[0][name]
        return len(found), len(found.unique()) == 3

    assert values("a", a=grey, columns=["a"]) == (1, True)
    assert values("a", a=grey, roles={"a": "image"}) == values("a", photo=grey, a=grey) == (3, False)
    assert values("a", photo=grey, a=grey, roles={"a": "mask"}) == (1, True)
    assert values("gt_mask", photo=grey, gt_mask=grey) == (1, True)
    assert len(shard(ours.Resize(25), seg=colours)[0]["seg"].flatten(1).unique(dim=1).T) == 3


def flip(image):
    return image.flip(-1) if random.random() + np.random.rand() + torch.rand(()) < 1.5 else image


class OwnFlip:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __call__(self, image):
        return image.flip(-2) if self.rng.random() < 0.5 else image


def test_all_images_of_a_sample_get_the_same_choices_from_any_step():
    steps = [
        theirs.RandomCrop(30),
        flip,
        OwnFlip(),
        ours.RandomCrop(28),
        theirs.ColorJitter(0.5),
        v2.RandomRotation(9),
    ]
    dataset = shard(steps, twin=PHOTO)
    samples = [dataset[0] for _ in range(20)]
    assert all(torch.equal(sample["image"], sample["twin"]) for sample in samples)
    assert len({sample["image"].numpy().tobytes() for sample in samples}) == 20


GEOMETRIES = {
    "ringfeed's": [ours.RandomResizedCrop(48, (0.7, 1)), ours.RandomHorizontalFlip(), ours.RandomCrop(44, 4)],
    "torchvision's": [
        theirs.RandomResizedCrop(48, (0.7, 1)),
        theirs.RandomApply([theirs.Pad(2, (0, 90, 0)), theirs.RandomVerticalFlip()], 0.7),
        theirs.RandomHorizontalFlip(),
        theirs.ToTensor(),
        theirs.Normalize(0, 1),
    ],
    "version 2": [v2.RandomCrop(36), v2.RandomHorizontalFlip(), v2.Resize(72), v2.ToDtype(torch.float)],
    "mixed": [
        ours.RandomCrop(38),
        ours.ImagesOnly(lambda image: image / 2),
        ours.RandomResizedCrop(48, (0.7, 1)),
    ],
}


@pytest.mark.parametrize("layout", ["CHW", "HWC"])
@pytest.mark.parametrize("name", GEOMETRIES)
def test_masks_and_boxes_stay_on_what_they_mark(name, layout):
    members = {"a": Image.fromarray(INSIDE), "deep": Image.fromarray(INSIDE * np.uint16(1000))}
    members |= {"half": Image.fromarray(INSIDE[::2, ::2]), "flags": np.dstack([INSIDE > 0] * 2)}
    members |= {
        "boxes": np.array([BOX]),
        "yolo": np.float32([20 / WIDTH, 18 / HEIGHT, 20 / WIDTH, 20 / HEIGHT]),
    }
    roles = {"flags.npy": "mask", "boxes.npy": "boxes", "yolo.npy": "boxes:yolo"}
    dataset, places = shard(GEOMETRIES[name], roles=roles, layout=layout, **members), set()
    torch.manual_seed(0)
    for sample in (dataset[0] for _ in range(10)):
        red, mask, deep, half = (
            sample[key][0] if layout == "CHW" else sample[key][..., 0]
            for key in ("image", "a", "deep", "half")
        )
        assert mask.unique().tolist() == [0, 7] and deep.dtype == torch.uint16
        assert torch.equal(deep.int(), 1000 * mask.int()) and torch.equal(half, mask)
        assert torch.equal(sample["flags.npy"][..., 1], mask > 0)
        assert ((red > red.max() / 2) != (mask > 0)).float().mean() < 0.03
        rows, columns = mask.nonzero().T
        left, top, right, bottom = box = sample["boxes.npy"][0]
        around = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
        assert (box - around).abs().max() <= 1.01
        shares = torch.stack([(left + right) / 2, (top + bottom) / 2, right - left, bottom - top])
        torch.testing.assert_close(sample["yolo.npy"], shares / torch.tensor(mask.shape[::-1] * 2))
        places.add(tuple(box.tolist()))
    assert len(places) > 3


@pytest.mark.parametrize("kind", ["xyxy", "xywh", "cxcywh"])
def test_boxes_move_as_in_torchvision(kind):
    corners = tv_tensors.BoundingBoxes(
        [BOX, [0.0, 0, 5, 30], [40, 1, 54, 40]], format="XYXY", canvas_size=(40, 54)
    )
    boxes = v2.ConvertBoundingBoxFormat(kind.upper())(corners)
    steps = [
        ("CenterCrop", (30, 60)),
        ("RandomHorizontalFlip", 1),
        ("Resize", (45, 20)),
        ("RandomVerticalFlip", 1),
    ]
    mine, expected = ([getattr(module, name)(size) for name, size in steps] for module in (ours, v2))
    batch = whole(shard(mine, roles={"b.npy": f"boxes:{kind}"}, b=boxes.numpy()))
    torch.testing.assert_close(batch["b.npy"][0], v2.Compose(expected)(boxes).as_subclass(torch.Tensor))


@pytest.mark.parametrize("step", [ours.Resize(8), theirs.RandomHorizontalFlip(), flip])
@pytest.mark.parametrize(
    ("name", "value", "looks"),
    [
        ("bbox", np.array(BOX), "boxes"),
        ("found", np.array([BOX]), "boxes"),
        ("xmin", np.array(3), "boxes"),
        ("keypoints", np.zeros((17, 3)), "points"),
        ("target", CLASSES, "a mask"),
    ],
)
def test_a_column_that_should_follow_the_image_needs_a_role_under_a_step_that_moves_pixels(
    step, name, value, looks
):
    with pytest.raises(ValueError, match=f"`{name}.npy` looks like {looks}"):
        shard(step, **{name: value})
    colours = [ours.Grayscale(), theirs.ColorJitter(0.1)]
    for steps, roles in ((colours, None), (step, {f"{name}.npy": "plain"})):
        assert np.array_equal(shard(steps, roles=roles, **{name: value})[0][f"{name}.npy"], value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"transform": flip, "a": with_palette(CLASSES)}, "not known what .*flip.* should do to column `a`"),
        ({"transform": theirs.RandAugment(), "a": with_palette(CLASSES)}, "not known what RandAugment"),
        ({"a": with_palette(CLASSES.T.copy())}, "turned by EXIF"),
        ({"b": np.array([[30, 8, 5, 5]]), "roles": {"b.npy": "boxes"}}, "state its format"),
        ({"b": np.zeros(3), "roles": {"b.npy": "boxes"}}, "a box is four numbers"),
        ({"roles": {"absent": "mask"}}, "there is no column `absent`"),
        ({"roles": {"image": "picture"}}, "`picture` is no role"),
        ({"roles": {"__key__": "mask"}}, "cannot be a mask"),
    ],
)
def test_what_cannot_follow_its_image_says_why(options, message):
    with pytest.raises((ValueError, OSError), match=message):
        shard(**options)[0]


def test_each_column_has_its_own_length_and_padding_and_padded_boxes_stay_padding():
    rows = {
        "image": [stored(PHOTO)] * 2,
        "boxes": [[BOX], []],
        "labels": [[4], []],
        "vector": [[1.0] * 5] * 2,
    }
    pq.write_table(pa.table(rows), "0.parquet")
    options = {"list_length": {"boxes": 2, "labels": 2}, "pad_values": {"boxes": -1, "labels": -100}}
    batch = whole(
        ringfeed.Parquet("0.parquet", ours.RandomHorizontalFlip(1), roles={"boxes": "boxes"}, **options)
    )
    assert batch["boxes"].tolist() == [[[24, 8, 44, 28], [-1] * 4], [[-1] * 4] * 2]
    assert batch["labels"].tolist() == [[4, -100], [-100, -100]] and batch["vector"].shape == (2, 5)
    with pytest.raises(ValueError, match=r"`labels` cannot hold the padding value 0\.5"):
        ringfeed.Parquet("0.parquet", list_length=2, pad_values={"labels": 0.5})
