"""The steps that warp, change colours, erase or hold other steps, against torchvision."""

import inspect
import pickle
import random
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import ks_2samp
from torchvision import transforms as theirs
from torchvision.transforms import functional

import ringfeed
from helpers.pictures import encoded, photo_folder, photograph, put
from helpers.processes import run
from ringfeed import transforms as ours

PHOTO = photograph(0, 61, 44)
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
MODES = theirs.InterpolationMode
FILTERS = (MODES.NEAREST, MODES.BILINEAR, MODES.BICUBIC)


def folder_of(transform, picture=PHOTO, **options):
    put("root/class/0.png", encoded(picture, "PNG"))
    return ringfeed.ImageFolder("root", transform, **options)


def batch_of(dataset):
    ((images, _),) = ringfeed.DataLoader(dataset, len(dataset), num_workers=1)
    return images


def seed_all(seed):
    torch.manual_seed(seed)
    random.seed(seed)


FIXED = [
    *[("Pad", [padding, (9, 8, 7)]) for padding in (3, (1, 2), (1, 2, 3, 4))],
    *[("Pad", [(5, 2), 0, mode]) for mode in ("edge", "reflect", "symmetric")],
    *[("RandomRotation", [(33, 33), mode, False, None, (9, 8, 7)]) for mode in FILTERS],
    *[("RandomRotation", [(angle, angle), MODES.NEAREST, True]) for angle in (-20, 90, 180)],
    ("RandomRotation", [(10, 10), MODES.BILINEAR, False, (5, 30)]),
    *[("RandomAffine", [(20, 20), None, (0.8, 0.8), (5, 5, -9, -9), mode, 50]) for mode in FILTERS],
    ("RandomAffine", [(-7, -7), None, None, (12, 12), MODES.NEAREST, 0, (3, 20)]),
    ("RandomPerspective", [0, 1, MODES.NEAREST]),
    *[("ColorJitter", [0] * place + [(0.4, 0.4)]) for place in range(4)],
    ("ColorJitter", []),
    *[("GaussianBlur", arguments) for arguments in ([5, 1.5], [(9, 3), 2])],
    ("RandomAdjustSharpness", [2, 1]),
    ("RandomSolarize", [100, 1]),
    ("RandomPosterize", [3, 1]),
    *[(f"Random{name}", [p]) for name in ("Grayscale", "Equalize", "Autocontrast", "Invert") for p in (0, 1)],
]


@pytest.mark.parametrize(("name", "arguments"), FIXED)
def test_fixed_arguments_give_torchvisions_pixels(name, arguments):
    step = pickle.loads(pickle.dumps(getattr(ours, name)(*arguments)))
    expected = functional.pil_to_tensor(getattr(theirs, name)(*arguments)(PHOTO))
    image = folder_of(step)[0][0]
    gap = (image.float() - expected).abs()
    interpolates = name == "GaussianBlur" or MODES.BILINEAR in arguments or MODES.BICUBIC in arguments
    assert gap.max() <= interpolates and gap.mean() < 0.1
    for given in (PHOTO, functional.pil_to_tensor(PHOTO), np.moveaxis(np.array(PHOTO), -1, 0)):
        assert torch.equal(step(given), image)


@pytest.mark.parametrize("name", sorted(set(ours.__all__) - {"ImagesOnly"}))
def test_a_step_has_torchvisions_arguments_and_its_public_name(name):
    def arguments(module):
        parameters = inspect.signature(getattr(module, name)).parameters.values()
        return [(one.name, getattr(one.default, "value", one.default)) for one in parameters]

    assert arguments(ours) == arguments(theirs)
    assert getattr(ours, name).__module__ == "ringfeed.transforms"


@pytest.mark.parametrize("policy", theirs.AutoAugmentPolicy)
def test_auto_augment_has_torchvisions_tables(policy):
    expected = [list(map(list, pair)) for pair in theirs.AutoAugment(policy).policies]
    for given in (policy, policy.value):
        assert ours.AutoAugment(given)._step["Augment"]["policy"]["Auto"]["pairs"] == expected


def fixed_steps(module):
    return [module.RandomSolarize(99, 1), module.RandomPosterize(2, 1), module.RandomRotation((20, 20))]


RANDOM = {
    "rotation": lambda m: m.RandomRotation(40),
    "affine": lambda m: m.RandomAffine(10, (0.1, 0.3), (0.7, 1.2), 15),
    "perspective": lambda m: m.RandomPerspective(0.6, 0.8),
    "jitter": lambda m: m.ColorJitter(1.2, 0.4, 0.4, 0.1),
    "blur": lambda m: m.GaussianBlur(5),
    "grey": lambda m: m.RandomGrayscale(0.3),
    "AutoAugment": lambda m: m.AutoAugment(theirs.AutoAugmentPolicy.SVHN),
    "RandAugment": lambda m: m.RandAugment(3, 12, fill=(9, 99, 0)),
    "TrivialAugment": lambda m: m.TrivialAugmentWide(),
    "AugMix": lambda m: m.AugMix(6, 2),
    "erasing": lambda m: m.Compose([m.ToTensor(), m.RandomErasing(0.8, ratio=(1, 3), value=(1, 0, 0.5))]),
    "noise": lambda m: m.Compose([m.ToTensor(), m.RandomErasing(0.8, value="random")]),
    "apply": lambda m: m.RandomApply(fixed_steps(m), 0.3),
    "choice": lambda m: m.RandomChoice(fixed_steps(m), [1, 5, 2]),
    "order": lambda m: m.RandomOrder(fixed_steps(m)),
    "apply in Python": lambda m: m.RandomApply([*fixed_steps(m), lambda image: image], 0.3),
    "choice in Python": lambda m: m.RandomChoice([*fixed_steps(m), lambda image: image], [1, 5, 2, 0]),
    "order in Python": lambda m: m.RandomOrder([*fixed_steps(m), lambda image: image]),
}


@pytest.mark.parametrize("name", RANDOM)
def test_random_results_are_distributed_as_torchvisions(name):
    def figures(images):
        images = torch.stack(images).double()
        parts = [images[:, 0, :8], images[:, 1, :, :8], images[:, 2], images.diff().abs(), images.std(1)]
        return torch.stack([part.flatten(1).mean(1) for part in parts], 1).numpy().round(3)

    seed_all(0)
    picture, expected = photograph(0, 32, 24), RANDOM[name](theirs)
    dataset = folder_of(RANDOM[name](ours), picture)
    assert bool(dataset._transform_split.rest) == name.endswith("Python")
    found = figures([dataset[0][0] for _ in range(600)])
    results = (expected(picture) for _ in range(600))
    wanted = figures([one if torch.is_tensor(one) else functional.pil_to_tensor(one) for one in results])
    assert ks_2samp(found, wanted, method="asymp").pvalue.min() > 1e-3 and found.std(0).max() > 0


def erase_all_but_the_edge(module, value):
    """Erases 15 by 15 pixels of 16 by 16, so that only the edge depends on the draw."""
    return module.RandomErasing(1, (0.88, 0.88), (1, 1), value)


def normalize(module):
    return module.Normalize(MEAN, STD)


ORDERS = {
    "erase last": lambda m: [m.ToTensor(), normalize(m), erase_all_but_the_edge(m, (1, 2, 3))],
    "erase bytes": lambda m: [erase_all_but_the_edge(m, 99), m.ToTensor(), normalize(m)],
    "erase between": lambda m: [m.ToTensor(), erase_all_but_the_edge(m, 0.3), normalize(m)],
    "erase, invert": lambda m: [erase_all_but_the_edge(m, (9, 0, 200)), m.RandomInvert(1)],
    "erase, grey": lambda m: [m.ToTensor(), erase_all_but_the_edge(m, (1, 0, 0)), m.RandomGrayscale(1)],
    "erase floats": lambda m: [m.ToTensor(), normalize(m), m.Grayscale(), erase_all_but_the_edge(m, -2)],
    "erase within": lambda m: [m.RandomApply([erase_all_but_the_edge(m, 9), m.RandomInvert(1)], 1)],
    "erase within, scale": lambda m: [m.RandomOrder([erase_all_but_the_edge(m, 9)]), m.ToTensor()],
    "scale within": lambda m: [m.ToTensor(), m.RandomApply([normalize(m)], 1)],
    "grey within": lambda m: [m.RandomChoice([m.Grayscale()]), m.RandomInvert(1)],
}


@pytest.mark.parametrize("layout", ["CHW", "HWC"])
@pytest.mark.parametrize("name", ORDERS)
def test_erasing_and_scaling_happen_where_they_stand(name, layout):
    picture = photograph(0, 16, 16).convert("L").convert("RGB")
    expected = functional.pil_to_tensor(picture)
    for step in ORDERS[name](theirs):
        expected = expected / 255 if isinstance(step, theirs.ToTensor) else step(expected)
    image = batch_of(folder_of(ORDERS[name](ours), picture, layout=layout))[0]
    image = image if layout == "CHW" else image.movedim(-1, 0)
    tolerance = int(name == "grey within")  # Torchvision's grey of a tensor is rounded down.
    torch.testing.assert_close(image[:, 1:-1, 1:-1], expected[:, 1:-1, 1:-1], rtol=0, atol=tolerance or 1e-5)


@pytest.mark.parametrize("mean", [0, 0.5])
@pytest.mark.parametrize(
    ("make", "tolerance"),
    [
        (lambda m: m.Pad((1, 2, 3, 4), 2), 0),
        (lambda m: m.Pad(3), 0),
        (lambda m: m.RandomApply([m.Pad(3, padding_mode="reflect"), m.Pad(1)], 1), 0),
        (lambda m: m.RandomRotation((180, 180)), 0),
        (lambda m: m.RandomGrayscale(1), 1e-5),
        (lambda m: m.GaussianBlur((7, 3), 1.5), 0.51 / 255 / 0.25),
    ],
)
def test_a_step_after_normalizing_gives_torchvisions_values(make, tolerance, mean):
    floats = functional.normalize(functional.to_tensor(PHOTO), mean, 0.25)
    expected = make(theirs)(floats)
    image = folder_of([ours.Normalize(mean, 0.25), make(ours)])[0][0]
    torch.testing.assert_close(image, expected, rtol=0, atol=tolerance)
    torch.testing.assert_close(make(ours)(floats), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("mode", FILTERS)
def test_floats_are_warped_as_by_pillow(mode):
    floats = functional.normalize(functional.to_tensor(PHOTO), MEAN, STD)
    arguments = [(20, 20), None, (0.8, 0.8), (5, 5), mode, 3]
    planes = [theirs.RandomAffine(*arguments)(Image.fromarray(plane.numpy())) for plane in floats]
    image = folder_of([normalize(ours), ours.RandomAffine(*arguments)])[0][0]
    torch.testing.assert_close(image, torch.from_numpy(np.stack(planes)), rtol=0, atol=1e-5)


def test_a_container_with_a_step_for_pillow_gives_it_a_picture():
    def steps(module):
        inner = [module.RandomInvert(1), lambda picture: picture.rotate(10), module.Pad(2)]
        return [module.RandomApply(inner, 1), lambda picture: picture.rotate(5), theirs.ToTensor()]

    assert torch.equal(folder_of(steps(ours))[0][0], theirs.Compose(steps(theirs))(PHOTO))


def test_a_container_of_ringfeeds_steps_gives_a_tensor_even_if_none_runs():
    assert torch.equal(ours.RandomApply([ours.Pad(1)], 0)(PHOTO), functional.pil_to_tensor(PHOTO))


def test_neither_the_cache_nor_workers_change_the_batches():
    steps = [
        ours.Resize((20, 20)),
        ours.Pad(2),
        ours.RandomApply([ours.ColorJitter(0.4)]),
        ours.RandAugment(),
    ]
    steps += [ours.Normalize(MEAN, STD), ours.RandomErasing(value="random")]

    def epochs(workers, **options):
        torch.manual_seed(0)
        loader = ringfeed.DataLoader(ringfeed.ImageFolder(root, steps, **options), 6, num_workers=workers)
        return torch.stack([images for _ in range(2) for images, _ in loader])

    root = photo_folder(count=6)
    plain = epochs(1)
    assert torch.equal(plain, epochs(2, cache_bytes=1e6)) and not torch.equal(*plain)


@pytest.mark.parametrize("step", [ours.AugMix(10), ours.RandAugment(), ours.RandomErasing(1, value=7)])
def test_a_grey_image_is_the_same_in_a_data_set_and_on_its_own(step):
    dataset = folder_of([ours.Grayscale(), step], cache_bytes=1e6)
    for seed in range(10):
        seed_all(seed)
        image = dataset[0][0]
        seed_all(seed)
        assert torch.equal(image, step(PHOTO.convert("L")))


def test_a_rotation_that_expands_needs_a_crop_for_a_batch():
    seed_all(0)
    root, turn = photo_folder(count=6), ours.RandomRotation(40, expand=True)
    dataset = ringfeed.ImageFolder(root, turn)
    assert len({images.shape for images, _ in ringfeed.DataLoader(dataset, 1, num_workers=1)}) > 3
    with pytest.raises(RuntimeError, match="size"):
        batch_of(dataset)
    assert batch_of(ringfeed.ImageFolder(root, [turn, ours.CenterCrop(9)])).shape == (6, 3, 9, 9)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ours.Pad(-1), "padding should be whole and from 0"),
        (lambda: ours.Pad(1, 0.5), "fill should be"),
        (lambda: ours.Pad(1, padding_mode="wrap"), "padding_mode should be"),
        (lambda: ours.RandomRotation(-5), "degrees should not be negative"),
        (lambda: ours.RandomRotation((9, 1)), r"RandomRotation\(.*the lower first"),
        (lambda: ours.RandomRotation(float("nan")), "degrees should be finite"),
        (lambda: ours.RandomRotation(5, "lanczos"), "nearest, bilinear or bicubic"),
        (lambda: ours.RandomAffine(0, translate=(2, 2)), "translate"),
        (lambda: ours.RandomAffine(0, shear=(1, 2, 3)), "shear should be 1 or 2 or 4"),
        (lambda: ours.RandomPerspective(2), "distortion_scale"),
        (lambda: ours.ColorJitter(hue=0.6), "hue"),
        (lambda: ours.ColorJitter("much"), "brightness should be"),
        (lambda: ours.GaussianBlur(4), "odd"),
        (lambda: ours.RandomPosterize(300), "1 to 8"),
        (lambda: ours.RandomInvert(2), "probability"),
        (lambda: ours.AutoAugment("mnist"), "policy should be"),
        (lambda: ours.RandAugment(magnitude=31), "magnitude"),
        (lambda: ours.AugMix(interpolation="bicubic"), "nearest or bilinear"),
        (lambda: ours.RandomErasing(value="noise"), "value should be"),
        (lambda: ours.RandomErasing(scale=(0, 2)), "scale should be"),
        (lambda: ours.RandomApply(ours.Pad(1)), "a list of steps"),
        (lambda: ours.RandomApply([ours.Pad]), "callable object"),
        (lambda: ours.RandomApply([abs], 2), "probability"),
        (lambda: ours.RandomChoice([]), "needs a step"),
        (lambda: ours.RandomChoice([abs], [0]), "one above 0"),
        (lambda: folder_of([ours.ToTensor(), ours.ColorJitter(0.1)]), "put it before ToTensor"),
        (
            lambda: folder_of([normalize(ours), ours.RandomOrder([ours.RandAugment()])]),
            "put it before ToTensor",
        ),
        (
            lambda: folder_of([ours.RandomErasing(value="random"), ours.ToTensor()]),
            "normalize the image before",
        ),
        (lambda: folder_of([ours.Grayscale(), ours.Pad(1, (1, 2, 3))]), "a grey image takes one number"),
        (lambda: ours.RandomInvert(0)(torch.zeros(3, 4, 4)), "takes an image of uint8"),
        (lambda: ours.RandomErasing(1)(torch.zeros(5, 40, 40)), "1 or 3 channels"),
        (lambda: ours.GaussianBlur(9)(torch.zeros(3, 4, 4)), "too small for a blur"),
    ],
)
def test_a_step_that_cannot_work_says_why_at_once(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def test_the_steps_need_neither_torch_nor_pillow():
    program = """
import sys
sys.modules.update(torch=None, torchvision=None, PIL=None)
import numpy as np
from ringfeed.transforms import *
steps = [RandomOrder([AutoAugment(), RandomRotation(9)]), Normalize(0.5, 0.5), Pad(1), RandomErasing(1)]
assert Compose(steps)(np.zeros((3, 8, 8), "u1")).shape == (3, 10, 10)
"""
    run([sys.executable, "-c", program])
