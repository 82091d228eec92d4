"""Each of torchvision's and timm's transforms against itself, over seeded random arguments and sizes."""

import itertools
import random
import warnings

import numpy as np
import pytest
import timm.data
import torch
import torchvision
from PIL import Image
from timm.data import auto_augment as timm_augment
from timm.data import transforms as timm_steps
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode as Mode
from torchvision.transforms import v2

import ringfeed
from helpers.loaders import Made
from helpers.pictures import photograph
from helpers.recipes import MEAN, STD, assert_same, differences, in_python, next_draws, seed_all

pytestmark = pytest.mark.filterwarnings("ignore:The transform `ToTensor")


class Arguments(random.Random):
    def size(self):
        return self.choice([self.randint(8, 70), (self.randint(8, 70), self.randint(8, 70))])

    def scaling(self):
        return self.choice([Mode.BILINEAR, Mode.BICUBIC] * 2 + [Mode.NEAREST, Mode.LANCZOS] * self.on_pillow)

    def fill(self):
        colours = [(self.randrange(256), 9, 200)] * (self.on_pillow and not self.is_grey)
        return self.choice([0, self.randrange(256), *colours])

    def padding(self):
        return self.choice([self.randint(0, 9), [self.randint(0, 9) for _ in range(self.choice([2, 4]))]])

    def border(self):
        return {
            "fill": self.fill(),
            "padding_mode": self.choice(["constant", "edge", "reflect", "symmetric"]),
        }

    def warp(self):
        modes = [Mode.NEAREST, Mode.BILINEAR] + [Mode.BICUBIC] * self.on_pillow
        return {"interpolation": self.choice(modes), "fill": self.fill()}

    def maybe(self, value):
        return self.choice([None, value])


def random_crop(T, a):
    border = a.border()
    size = a.size() if a.on_pillow or border["padding_mode"] in ("constant", "edge") else 20
    return T.RandomCrop(size, a.maybe(a.padding()), pad_if_needed=True, **border)


def rotation(T, a):
    degrees = a.choice([a.uniform(0, 180), (90, 90), (180, 180), (-90, -90), 0])
    expands = a.on_pillow and a.random() < 0.5
    return T.RandomRotation(degrees, expand=expands, center=None if expands else a.maybe([9, 14]), **a.warp())


def affine(T, a):
    shear = a.choice([None, 20, (-5, 15), (-10, 10, 0, 25)])
    bounds = a.uniform(0, 60), a.maybe((0.2, 0.3)), a.maybe((0.6, 1.5)), shear
    return T.RandomAffine(*bounds, center=a.maybe([9, 14]), **a.warp())


def colours(T):
    return [T.RandomInvert(), T.RandomHorizontalFlip(), T.ColorJitter(0.5), T.RandomSolarize(99)]


STEPS = {
    "Resize": lambda T, a: T.Resize(a.size(), a.scaling()),
    "Resize with a limit": lambda T, a: T.Resize(a.randint(20, 40), a.scaling(), max_size=45),
    "CenterCrop": lambda T, a: T.CenterCrop(a.size()),
    "RandomCrop": random_crop,
    "RandomResizedCrop": lambda T, a: T.RandomResizedCrop(
        a.size(), a.choice([(0.08, 1), (0.9, 1), (2, 3)]), a.choice([(0.75, 4 / 3), (0.2, 5)]), a.scaling()
    ),
    "Pad": lambda T, a: T.Pad(a.padding(), **a.border()),
    "RandomHorizontalFlip": lambda T, a: T.RandomHorizontalFlip(a.random()),
    "RandomVerticalFlip": lambda T, a: T.RandomVerticalFlip(a.random()),
    "RandomRotation": rotation,
    "RandomAffine": affine,
    "RandomPerspective": lambda T, a: T.RandomPerspective(a.uniform(0, 0.7), 0.8, **a.warp()),
    "ColorJitter": lambda T, a: T.ColorJitter(*(a.choice([0, a.uniform(0, top)]) for top in (1, 1, 1, 0.5))),
    "Grayscale": lambda T, a: T.Grayscale(a.choice([1, 3])),
    "RandomGrayscale": lambda T, a: T.RandomGrayscale(0.7),
    "GaussianBlur": lambda T, a: T.GaussianBlur(a.choice([3, 23, (5, 9)]), a.choice([(0.1, 2.0), 4.0])),
    "RandomAdjustSharpness": lambda T, a: T.RandomAdjustSharpness(a.uniform(0, 3), 0.8),
    "RandomSolarize": lambda T, a: T.RandomSolarize(a.uniform(0, 255), 0.8),
    "RandomPosterize": lambda T, a: T.RandomPosterize(a.randint(1, 8), 0.8),
    "RandomEqualize": lambda T, a: T.RandomEqualize(0.8),
    "RandomAutocontrast": lambda T, a: T.RandomAutocontrast(0.8),
    "RandomInvert": lambda T, a: T.RandomInvert(0.8),
    "AutoAugment": lambda T, a: T.AutoAugment(a.choice(list(v1.AutoAugmentPolicy)), **a.warp()),
    "RandAugment": lambda T, a: T.RandAugment(
        a.randint(0, 3), a.randint(0, 19), a.choice([20, 31]), **a.warp()
    ),
    "TrivialAugmentWide": lambda T, a: T.TrivialAugmentWide(a.choice([31, 31, 8]), **a.warp()),
    "AugMix": lambda T, a: T.AugMix(
        a.randint(1, 10), a.randint(1, 3), a.choice([-1, 2]), a.uniform(0.3, 2), a.random() < 0.7
    ),
    "RandomApply": lambda T, a: T.RandomApply(a.choice([list, torch.nn.ModuleList])(colours(T)), a.random()),
    "RandomChoice": lambda T, a: T.RandomChoice(colours(T), a.maybe([0.1, 0.2, 0.3, 0.4])),
    "RandomOrder": lambda T, a: T.RandomOrder(colours(T)),
}
# On a Pillow image, these may differ by a level here and there. The others are the same in every bit.
ROUNDED = {"RandomRotation", "RandomAffine", "RandomPerspective", "GaussianBlur"}
ROUNDED |= {"AutoAugment", "RandAugment", "TrivialAugmentWide", "AugMix"}


def both_ways(transform, *inputs, seed=0):
    """What the transform gives when compiled and when not, each with the generators' next draws."""
    dataset, results = Made(1, lambda _: transform(*inputs)), []
    for read in ringfeed.compile(dataset), dataset:
        seed_all(seed)
        results.append((read[0], next_draws()))
    return results


def steps_in_python(transform, *inputs):
    return in_python(ringfeed.compile(Made(2, lambda _: transform(*inputs))))


def assert_unbiased(ours, theirs, what, levels=1.0):
    for difference in differences(ours, theirs):
        assert np.abs(difference).mean() < levels, what
        planes = difference if len(difference) in (1, 3) else np.moveaxis(np.atleast_3d(difference), 2, 0)
        assert np.abs(planes.mean((1, 2))).max() < levels / 2, what


@pytest.mark.parametrize("on_pillow", [True, False], ids=["pillow", "tensor"])
@pytest.mark.parametrize("library", [v1, v2], ids=["v1", "v2"])
@pytest.mark.parametrize("name", STEPS)
def test_a_step_of_torchvision_gives_its_own_result(name, library, on_pillow):
    for seed in range(40 if "Aug" in name else 12):
        arguments = Arguments(seed)
        arguments.on_pillow, arguments.is_grey = on_pillow, seed % 4 == 3
        image = photograph(seed, arguments.randint(24, 90), arguments.randint(24, 90))
        image = image.convert("L") if arguments.is_grey else image
        image = image if on_pillow else v2.functional.pil_to_tensor(image)
        step = STEPS[name](library, arguments)
        ours, theirs = both_ways(step, image, seed=seed)
        if on_pillow and name not in ROUNDED:
            assert_same(ours, theirs)
        else:
            assert_unbiased(ours, theirs, (seed, step), levels=0.5 if on_pillow and name != "AugMix" else 2)
        # Torch turns a tensor by a right angle with no copy.
        if seed < 4 and (on_pillow or "Rotation" not in name):
            assert set(steps_in_python(step, image)) <= {"RandomChoice", "RandomOrder"} & {name}, (seed, step)


@pytest.mark.parametrize("mode", ["BILINEAR", "BICUBIC"])
def test_a_resized_crop_of_a_tensor_has_its_channels_where_torch_puts_them(mode):
    image = v2.functional.pil_to_tensor(photograph(0, 48, 48))
    earlier = [v2.CenterCrop(40), v2.CenterCrop((30, 48)), v2.CenterCrop((20, 40))]
    # Rust resizes floats only bilinearly.
    earlier += [v2.RandomHorizontalFlip(1), *[v2.ToDtype(torch.float32, scale=True)] * (mode == "BILINEAR")]
    for steps in itertools.permutations(earlier, 2):
        recipe = v2.Compose([*steps, v2.Resize((16, 16), Mode[mode])])
        assert_unbiased(*both_ways(recipe, image), steps, levels=2)


@pytest.mark.parametrize("library", [v1, v2], ids=["v1", "v2"])
def test_every_magnitude_of_a_policy_is_torchvisions(library):
    image = photograph(0, 48, 33)
    steps = [library.RandAugment(1, magnitude) for magnitude in range(31)] * 10 + [
        library.TrivialAugmentWide()
    ] * 600
    for seed, step in enumerate(steps):
        assert_same(*both_ways(step, image, seed=seed))


CONVERSIONS = [
    [v1.ToTensor(), v1.Normalize(MEAN, STD)],
    [v1.PILToTensor(), v1.ConvertImageDtype(torch.float32), v1.Normalize(0.5, 0.25, inplace=True)],
    [v1.Grayscale(), v1.ToTensor(), v1.Normalize((0.1307,), (0.3081,)), v1.RandomErasing(1, value=0.5)],
    [
        v1.ToTensor(),
        v1.RandomErasing(1, value=(0.1, 0.2, 0.3)),
        v1.Normalize(torch.tensor(MEAN), np.array(STD)),
    ],
    [v1.ToTensor(), v1.Pad(3), v1.Normalize(MEAN, STD), v1.RandomCrop(20), v1.RandomHorizontalFlip()],
    [
        v2.ToImage(),
        v2.ToDtype(torch.uint8, scale=True),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize(MEAN, STD),
    ],
    [v2.ToImage(), v2.RandomErasing(1, value=7), v2.ToDtype(torch.float32), v2.ToPureTensor()],
    [
        v2.Grayscale(),
        v2.RGB(),
        v2.Identity(),
        v2.PILToTensor(),
        v2.ConvertImageDtype(),
        v2.RandomErasing(0.7),
    ],
    [timm_steps.MaybeToTensor(), timm_steps.MaybeToTensor(), timm_steps.MaybePILToTensor()],
    [timm_steps.ToNumpy()],
    [torchvision.models.ResNet18_Weights.DEFAULT.transforms(crop_size=24, resize_size=30)],
]


@pytest.mark.parametrize("steps", CONVERSIONS)
def test_conversions_and_erasing_give_every_bit(steps):
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(40, 50, 3), dtype=np.uint8))
    for seed in range(8):
        assert_same(*both_ways(v1.Compose(steps), image, seed=seed))
    assert not steps_in_python(v1.Compose(steps), image)


@pytest.mark.parametrize("library", [v1, v2], ids=["v1", "v2"])
def test_erasing_with_noise_draws_torchs_noise(library):
    for seed, side in enumerate([4, 5, 6, 30, 31, 32] * 3):
        recipe = v1.Compose([v1.ToTensor(), library.RandomErasing(1, value="random")])
        (difference,) = differences(*both_ways(recipe, photograph(seed, side, side), seed=seed))
        assert np.abs(difference).max() < 1e-4
    assert not steps_in_python(recipe, photograph())


@pytest.mark.parametrize(
    ("step", "is_in_python"),
    [
        (v1.Resize(20), False),
        (v1.Resize(20, Mode.BICUBIC), True),
        (v1.Resize(20, antialias=False), True),
        (v1.Pad(4, fill=1), True),
        (v1.ColorJitter(0.4), True),
        (v1.RandomSolarize(0.5, 1), True),
        (v1.RandomErasing(1, inplace=True), True),
        (v1.ConvertImageDtype(torch.float16), True),
    ],
    ids=str,
)
def test_a_step_on_floats_is_left_to_torch_unless_bytes_give_the_same(step, is_in_python):
    recipe, image = v1.Compose([v1.ToTensor(), step]), photograph(0, 50, 40)
    (difference,) = differences(*both_ways(recipe, image))
    assert np.abs(difference).mean() <= (0 if is_in_python else 0.5 / 255)
    assert steps_in_python(recipe, image) == [type(step).__name__] * is_in_python


@pytest.mark.parametrize("first", [v2.ToImage(), v1.PILToTensor(), v1.ToTensor()], ids=str)
def test_noise_after_a_conversion_is_drawn_as_before(first):
    steps = [
        v2.RandomResizedCrop(24),
        first,
        v2.RandomHorizontalFlip(),
        v2.ToDtype(torch.float32, scale=True),
    ]
    assert_same(*both_ways(v2.Compose([*steps, v2.GaussianNoise(), torch.rand_like]), photograph()))


@pytest.mark.parametrize(
    "steps", [[v1.Grayscale(), v1.ToTensor()], [v2.ToImage(), v2.ToDtype(torch.float32)]]
)
def test_a_mask_that_is_resized_as_floats_keeps_its_fractions(steps):
    mask = photograph().point(lambda value: value > 128)
    assert_same(*both_ways(v1.Compose([*steps, v2.Resize(50)]), mask))


def test_another_default_dtype_is_honoured():
    recipe = v1.Compose([v1.RandomCrop(50), v1.RandomHorizontalFlip(), v1.ToTensor()])
    both_ways(recipe, photograph())
    torch.set_default_dtype(torch.float64)
    try:
        assert_same(*both_ways(recipe, photograph()))
    finally:
        torch.set_default_dtype(torch.float32)


OTHERS = [
    v1.FiveCrop(20),
    v1.TenCrop(20),
    v2.RandomResize(20, 60),
    v2.RandomShortestSize([20, 30], 35),
    v2.ScaleJitter((40, 40)),
    v2.Resize(None, max_size=30),
    timm_steps.RandomResizedCropAndInterpolation(24, interpolation="random"),
    timm_steps.ResizeKeepRatio(30, longest=0.5, random_scale_prob=1),
]


@pytest.mark.parametrize("step", OTHERS, ids=lambda step: type(step).__name__)
def test_a_step_that_draws_in_python_still_has_rust_move_its_pixels(step):
    recipe = v1.Compose([v1.RandomHorizontalFlip(), step])
    for seed in range(5):
        assert_same(*both_ways(recipe, photograph(seed, 70, 50), seed=seed))
    assert not steps_in_python(recipe, photograph())


@pytest.mark.parametrize(
    "step",
    [
        v2.RandomZoomOut(),
        v1.Pad(-3),
        v1.Resize(20, Mode.HAMMING),
        v2.RandomRotation(30, fill={Image.Image: 200, "others": 0}),
        v2.RandomPhotometricDistort(),
        v1.ElasticTransform(),
        timm_steps.CenterCropOrPad(60),
        timm_steps.RandomCropOrPad(45),
    ],
    ids=lambda step: type(step).__name__,
)
def test_any_other_step_gives_what_it_gave(step):
    recipe = v1.Compose([v1.RandomHorizontalFlip(), step, v1.RandomVerticalFlip()])
    for seed in range(3):
        assert_same(*both_ways(recipe, photograph(seed, 70, 50), seed=seed))


@pytest.mark.parametrize("name", sorted(timm_augment.NAME_TO_OP))
def test_a_change_of_timms_gives_its_own_result(name):
    for seed in range(6):
        fill, image = (124, 116, 104), photograph(seed, 60 + seed, 45)
        settings = {"img_mean": fill, "translate_const": 20, "magnitude_std": 2}
        if seed % 3 == 2:
            settings["img_mean"], image = 128, image.convert("L")
        recipe = v1.Compose([v1.RandomHorizontalFlip(), timm_augment.AugmentOp(name, 1, 2 * seed, settings)])
        assert_unbiased(*both_ways(recipe, image, seed=seed), seed, levels=0.2)
        if seed == 3:
            assert bool(steps_in_python(recipe, image)) == name.startswith("GaussianBlur")


@pytest.mark.parametrize("policy", ["rand-m9-mstd0.5-inc1", "original", "3a", "augmix-m5-w2", None])
def test_timms_recipes_give_their_own_results(policy):
    options = {"auto_augment": policy, "interpolation": "bicubic", "re_prob": 0.5, "re_mode": "pixel"}
    for recipe in timm.data.create_transform(40, is_training=True, **options), timm.data.create_transform(40):
        for seed in range(10):
            assert_unbiased(
                *both_ways(recipe, photograph(seed, 90, 70), seed=seed), seed, levels=0.5 / 255 / max(STD)
            )


@pytest.mark.parametrize("starts_with_tensor", [False, True])
@pytest.mark.parametrize("is_spread", [False, True])
def test_masks_and_boxes_follow_the_image(starts_with_tensor, is_spread):
    geometry = [
        v2.RandomResizedCrop(40),
        v2.RandomHorizontalFlip(),
        v2.RandomRotation(20, fill={tv_tensors.Mask: 255, "others": 0}),
    ]
    steps = [*geometry, v2.ColorJitter(0.3, 0.3), v2.RandomCrop(44, pad_if_needed=True), v2.ToImage()]
    steps += [
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize(MEAN, STD),
        v2.SanitizeBoundingBoxes(labels_getter=None),
        v2.ToPureTensor(),
    ]
    recipe = v2.Compose([v2.ToImage()] * starts_with_tensor + steps)
    boxes = tv_tensors.BoundingBoxes([[5, 5, 60, 40], [20, 10, 50, 45]], format="XYXY", canvas_size=(50, 70))
    target = {
        "boxes": boxes,
        "mask": tv_tensors.Mask(torch.arange(7000).reshape(2, 50, 70) % 21),
        "id": torch.tensor([3]),
    }
    for seed in range(6):
        sample = (photograph(seed, 70, 50), target)
        ours, theirs = both_ways(recipe, *(sample if is_spread else [sample]), seed=seed)
        image, *others = differences(ours, theirs)
        assert np.abs(image).mean() < 1 / 255 / max(STD)
        assert not any(other.any() for other in others)
    in_rust = (
        {"ColorJitter", "ToImage", "ToDtype", "Normalize"} if not starts_with_tensor else {"ColorJitter"}
    )
    assert not in_rust & set(steps_in_python(recipe, *sample))


@pytest.mark.parametrize(
    ("step", "image"),
    [
        (v1.RandomCrop(300), photograph()),
        (v1.Normalize(MEAN, STD), photograph()),
        (v1.Compose([v1.ToTensor(), v1.ToTensor()]), photograph()),
        (v1.Compose([v1.Grayscale(), v1.ToTensor(), v1.Normalize(MEAN, STD)]), photograph()),
        (v1.GaussianBlur(23), photograph(0, 8, 8)),
        (v1.RandomErasing(1), photograph()),
        (v1.Compose([v1.Grayscale(), v1.Pad(2, (0, 0, 0))]), photograph()),
        (v1.Compose([v1.Grayscale(), v1.ToTensor(), v1.RandomErasing(1, value=(0, 0, 0))]), photograph()),
        (v1.Compose([v1.PILToTensor(), v1.Pad(2, (1, 2, 3))]), photograph()),
        (v2.RandomCrop(8), "no image"),
        (v1.Resize(8), (photograph(), 3)),
    ],
)
def test_a_step_that_fails_raises_its_own_error(step, image):
    dataset = Made(1, lambda _: step(image))
    with warnings.catch_warnings(action="ignore"), pytest.raises(Exception) as plain:
        dataset[0]
    with pytest.raises(plain.type) as compiled:
        ringfeed.compile(dataset)[0]
    assert str(compiled.value) == str(plain.value)


def test_a_step_whose_library_has_changed_is_left_to_it(monkeypatch):
    monkeypatch.setattr(v1.functional, "invert", v1.functional.hflip)
    recipe = v1.Compose([v1.RandomInvert(0.987), v1.ToTensor()])
    assert_same(*both_ways(recipe, photograph()))
    steps = ringfeed.explain(ringfeed.compile(Made(1, lambda _: recipe(photograph())))).steps
    assert [(step.runs_in, "disagreed" in (step.reason or "")) for step in steps[1:]] == [
        ("Python", True),
        ("Rust", False),
    ]
