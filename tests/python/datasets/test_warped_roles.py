"""Masks and boxes under warps, policies and containers."""

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as theirs
from torchvision import tv_tensors
from torchvision.transforms import v2

import ringfeed
from helpers.pictures import encoded, npy, write_shard
from ringfeed import transforms as ours

HEIGHT, WIDTH = 60, 74
BOXES = np.float32([[25, 20, 45, 38], [0, 0, 9, 30], [50, 1, 74, 60]])
INSIDE = np.zeros((HEIGHT, WIDTH), "u1")
INSIDE[20:38, 25:45] = 7
CLASSES = np.random.default_rng(0).integers(1, 1 << 31, (HEIGHT, WIDTH), "i4")
PHOTO = Image.fromarray(np.dstack([INSIDE * 36] * 3))
# It ends the recipe, so that Python runs the steps after it.
IN_PYTHON = ours.ImagesOnly(lambda image: image)


def shard(steps, mask=INSIDE):
    members = [("a.png", encoded(PHOTO, "PNG")), ("a.m.npy", npy(mask)), ("a.b.npy", npy(BOXES))]
    return ringfeed.TarShards(write_shard("0.tar", members), steps, roles={"m.npy": "mask", "b.npy": "boxes"})


@pytest.mark.parametrize("first", [[], [IN_PYTHON]])
@pytest.mark.parametrize(
    "make",
    [
        lambda m, **options: m.RandomRotation((25, 25), **options),
        lambda m, **options: m.RandomRotation((-70, -70), center=(20, 30), **options),
        lambda m, **options: m.RandomRotation((90, 90), expand=True, **options),
        lambda m, **options: m.RandomAffine((10, 10), None, (1.2, 1.2), (8, 8, -5, -5), **options),
    ],
)
def test_a_mask_is_warped_as_by_pillow_and_boxes_as_by_torchvision(make, first):
    sample = shard([*first, ours.Pad(2, 9), make(ours, interpolation="bicubic", fill=9)], CLASSES)[0]
    assert np.array_equal(sample["m.npy"], make(theirs)(Image.fromarray(np.pad(CLASSES, 2))))
    boxes = tv_tensors.BoundingBoxes(BOXES, format="XYXY", canvas_size=(HEIGHT, WIDTH))
    expected = make(v2)(v2.Pad(2)(boxes)).as_subclass(torch.Tensor)
    torch.testing.assert_close(sample["b.npy"], expected, rtol=0, atol=1e-3)


def turn():
    return ours.RandomRotation(40, "bilinear", expand=True)


STEPS = {
    "warps": [turn(), ours.RandomAffine(9, (0.1, 0.1), (0.8, 1.1), 9), ours.RandomHorizontalFlip()],
    "perspective": [ours.RandomPerspective(0.5, 1)],
    "RandAugment": [ours.RandAugment(3, 6)],
    "containers": [ours.RandomOrder([ours.RandomApply([turn()]), ours.RandomChoice([ours.Pad(3), turn()])])],
    "a container with torchvision's": [
        ours.RandomOrder([turn(), theirs.RandomHorizontalFlip(), ours.Compose([IN_PYTHON, ours.Pad(3)])])
    ],
    "a container for Pillow": [ours.RandomOrder([turn(), theirs.RandomVerticalFlip()]), theirs.ToTensor()],
    "floats": [ours.Normalize(0.1, 1), ours.RandomPerspective(0.5, 1)],
}


@pytest.mark.parametrize("first", [[], [IN_PYTHON]])
@pytest.mark.parametrize("name", STEPS)
def test_masks_and_boxes_stay_on_what_they_mark(name, first):
    torch.manual_seed(0)
    dataset, places = shard([*first, *STEPS[name]]), set()
    for sample in (dataset[0] for _ in range(30)):
        red, mask, box = sample["image"][0], sample["m.npy"], sample["b.npy"][0]
        assert mask.unique().tolist() == [0, 7]
        # A policy can soften and then equalise, which widens or narrows the mark on all sides.
        bright = (red > red[mask > 0].median() / 2).nonzero()
        assert (bright.float().mean(0) - mask.nonzero().float().mean(0)).abs().max() < 0.4
        assert 0.7 < len(bright) / mask.count_nonzero() < 1.3
        rows, columns = mask.nonzero().T
        around = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
        margins = (around - box) * torch.tensor([1, 1, -1, -1])
        # Each further warp makes a box looser.
        assert margins.min() > -1.5 and margins.max() < (1.6 if name in ("perspective", "floats") else 15)
        places.add(tuple(box.tolist()))
    assert len(places) > 5


@pytest.mark.parametrize("first", [[], [IN_PYTHON]])
def test_colours_and_erasing_leave_masks_and_boxes_alone(first):
    steps = [ours.ColorJitter(0.4), ours.GaussianBlur(5), ours.RandomApply([ours.RandomInvert(1)], 1)]
    sample = shard([*first, *steps, ours.RandomErasing(1)], CLASSES)[0]
    assert np.array_equal(sample["m.npy"], CLASSES) and np.array_equal(sample["b.npy"], BOXES)


@pytest.mark.parametrize("first", [[], [IN_PYTHON]])
@pytest.mark.parametrize("step", [ours.TrivialAugmentWide(), ours.RandomApply([ours.RandomRotation(9)])])
def test_a_smaller_mask_gets_its_images_size_whatever_is_drawn(step, first):
    torch.manual_seed(0)
    dataset = shard([*first, step], INSIDE[::2, ::2])
    assert {dataset[0]["m.npy"].shape for _ in range(20)} == {(HEIGHT, WIDTH)}


@pytest.mark.parametrize("first", [[], [IN_PYTHON]])
@pytest.mark.parametrize(
    ("step", "message"),
    [
        (ours.AugMix(), "cannot follow AugMix"),
        (ours.RandomApply([ours.AugMix()], 0.01), "cannot follow AugMix"),
        (ours.RandomChoice([ours.Pad(1), abs]), "not known what .*abs.* should do"),
    ],
)
def test_a_step_that_masks_cannot_follow_is_refused_at_once(step, message, first):
    with pytest.raises(ValueError, match=message):
        shard([*first, step])
