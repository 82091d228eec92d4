"""Decoding and transforms, against Pillow and torchvision."""

import struct

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from scipy.stats import ks_2samp
from torchvision import transforms as theirs
from torchvision.transforms import functional

import ringfeed
from helpers.pictures import encoded, halved, huge_png, photograph, put
from ringfeed import transforms as ours

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def folder_of(content, transform=None, name="image.jpg", **options):
    put(f"root/class/{name}", content)
    return ringfeed.ImageFolder("root", transform, **options)


def difference(image, picture):
    expected = functional.pil_to_tensor(picture)
    assert (image.shape, image.dtype) == (expected.shape, torch.uint8)
    return (image.float() - expected).abs()


def with_alpha(picture):
    picture.putalpha(Image.linear_gradient("L").resize(picture.size))
    return picture


PHOTO = photograph(0, 163, 121)
JPEGS = {
    "4:2:0": encoded(PHOTO),
    "4:2:2": encoded(PHOTO, subsampling=1),
    "4:4:4": encoded(PHOTO, subsampling=0, quality=98),
    "progressive": encoded(PHOTO, progressive=True),
    "restarts": encoded(PHOTO, restart_marker_blocks=3),
    "grey": encoded(PHOTO.convert("L")),
    "progressive grey": encoded(PHOTO.convert("L"), progressive=True),
    "rgb": encoded(PHOTO, keep_rgb=True),
    "cmyk": encoded(Image.merge("CMYK", [*PHOTO.split(), PHOTO.convert("L").point(lambda v: v // 3)])),
    "progressive cmyk": encoded(PHOTO.convert("CMYK"), progressive=True),
    "one pixel": encoded(PHOTO.resize((1, 1))),
    "trailer": encoded(PHOTO) + b"what a phone appends",
    "stray bytes": encoded(PHOTO).replace(b"\xff\xdb", b"stray\xff\xdb", 1),
    "two pictures": encoded(PHOTO, "MPO", save_all=True, append_images=[PHOTO.rotate(90)]),
}
RARE_JPEGS = {"progressive", "progressive grey", "rgb", "cmyk", "progressive cmyk", "stray bytes"}
OTHERS = {
    **{f"png {mode}": encoded(PHOTO.convert(mode), "PNG") for mode in ("RGB", "L", "P", "1")},
    "png alpha": encoded(with_alpha(PHOTO.copy()), "PNG"),
    "png grey alpha": encoded(with_alpha(PHOTO.convert("L")), "PNG"),
    "png clear palette": encoded(PHOTO.quantize(16), "PNG", transparency=3, bits=4),
    "webp lossless": encoded(with_alpha(PHOTO.copy()), "WEBP", lossless=True, exact=True),
    "webp lossy": encoded(PHOTO, "WEBP"),
    "webp animated": encoded(PHOTO, "WEBP", lossless=True, save_all=True, append_images=[PHOTO.rotate(9)]),
    **{f"bmp {mode}": encoded(PHOTO.convert(mode), "BMP") for mode in ("RGB", "L", "P", "1", "RGBA")},
}


@pytest.mark.parametrize("kind", JPEGS | OTHERS)
def test_every_kind_of_image_decodes_as_in_pillow_whatever_its_name(kind):
    image, _ = folder_of((JPEGS | OTHERS)[kind])[0]
    gap = difference(image, Image.open("root/class/image.jpg").convert("RGB"))
    assert gap.max() <= (5 if kind in RARE_JPEGS else 1 if "webp" in kind else 0) and gap.mean() < 0.5


def test_sixteen_bits_are_scaled_to_eight():
    deep = np.linspace(0, 65535, 40 * 50).reshape(40, 50).astype(np.uint16)
    image, _ = folder_of(encoded(Image.fromarray(deep), "PNG"))[0]
    assert (image.numpy() == np.rint(deep / 257)).all()


@pytest.mark.parametrize("kind", sorted(JPEGS.keys() - {"one pixel"}))
def test_a_crop_that_is_decoded_alone_equals_that_of_the_whole(kind):
    whole, _ = folder_of(JPEGS[kind])[0]
    cropped = ringfeed.ImageFolder("root", ours.RandomResizedCrop(40))
    for seed in range(25):
        torch.manual_seed(seed)
        image, _ = cropped[0]
        torch.manual_seed(seed)
        assert torch.equal(image, cropped.transform(whole))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_turns_an_image_only_when_asked_to(kind, orientation):
    (exif := Image.Exif())[0x0112] = orientation
    stored, _ = folder_of(encoded(PHOTO, kind, exif=exif))[0]
    turned, _ = ringfeed.ImageFolder("root", ours.CenterCrop((50, 70)), exif_rotate=True)[0]
    picture = Image.open("root/class/image.jpg")
    assert difference(stored, picture).max() <= (kind == "WEBP")
    assert difference(turned, theirs.CenterCrop((50, 70))(ImageOps.exif_transpose(picture))).max() <= (
        kind == "WEBP"
    )


def huge_jpeg():
    content = JPEGS["4:2:0"]
    frame = content.index(b"\xff\xc0") + 5
    return content[:frame] + struct.pack(">HH", 60000, 60000) + content[frame + 4 :]


BAD = {
    "empty": (b"", "empty"),
    "html": (b"<html>404</html>", "not a JPEG"),
    "header only": (JPEGS["4:2:0"][:200], "damaged"),
    **{f"half {kind}": (halved(JPEGS[kind]), "cut short") for kind in ("4:2:0", "progressive", "restarts")},
    "last bytes lost": (JPEGS["4:2:0"][:-40], "cut short"),
    "rest zeroed": (halved(JPEGS["4:2:0"]).ljust(len(JPEGS["4:2:0"]), b"\0"), "damaged"),
    **{f"half {kind}": (halved(OTHERS[kind]), "damaged") for kind in ("png RGB", "webp lossy", "bmp RGB")},
    "huge png": (huge_png(20000), "exceeds the limit of 268435456 pixels"),
    "huge jpeg": (huge_jpeg(), "exceeds the limit of 268435456 pixels"),
}


@pytest.mark.parametrize("kind", BAD)
def test_a_bad_file_is_an_error_with_its_path_whatever_the_crop(kind):
    content, message = BAD[kind]
    dataset = folder_of(content, ours.RandomCrop(8))
    for _ in range(20):
        with pytest.raises(OSError, match=f"root/class/image.jpg: .*{message}"):
            dataset[0]


@pytest.mark.parametrize("kind", ["4:2:0", "grey", "restarts"])
def test_a_baseline_jpeg_that_ends_early_is_not_filled_in(kind):
    with pytest.raises(OSError, match="damaged"):
        folder_of(halved(JPEGS[kind]) + b"\xff\xd9")[0]


def test_changed_bytes_give_an_image_or_an_error():
    random, dataset, errors = np.random.default_rng(0), folder_of(b"", ours.RandomResizedCrop(16)), 0
    for content in (JPEGS | OTHERS).values():
        for _ in range(20):
            changed = np.frombuffer(content, np.uint8).copy()
            changed[random.integers(0, min(700, len(changed)), 2)] ^= np.uint8(1 << random.integers(8))
            put("root/class/image.jpg", changed.tobytes())
            try:
                assert dataset[0][0].shape == (3, 16, 16)
            except OSError:
                errors += 1
    assert errors > 50


BICUBIC, LANCZOS = theirs.InterpolationMode.BICUBIC, theirs.InterpolationMode.LANCZOS
FIXED = [
    *[("Resize", [size]) for size in (7, 64, 121, 300, (224, 224), (30, 400), [50])],
    ("Resize", [100, theirs.InterpolationMode.BILINEAR, 110]),
    ("Resize", [(50, 60), BICUBIC]),
    ("Resize", [(50, 60), LANCZOS]),
    ("Resize", [(242, 326), theirs.InterpolationMode.NEAREST]),
    *[("CenterCrop", [size]) for size in (50, (120, 158), (118, 160), (130, 60), 200)],
    ("RandomResizedCrop", [64, (2, 2), (3, 4)]),
    ("RandomResizedCrop", [64, (2, 2), (0.2, 0.3)]),
    *[("RandomCrop", [(131, 167), (1, 3, 3, 7), False, (9, 8, 7), mode]) for mode in ("constant", "edge")],
    *[("RandomCrop", [(131, 167), (2, 5), False, 0, mode]) for mode in ("reflect", "symmetric")],
    *[(name, [chance]) for name in ("RandomHorizontalFlip", "RandomVerticalFlip") for chance in (0, 1)],
    *[("Grayscale", [channels]) for channels in (1, 3)],
]


@pytest.mark.parametrize(("name", "arguments"), FIXED)
def test_a_transform_agrees_with_torchvisions(name, arguments):
    transform, expected = (getattr(module, name)(*arguments) for module in (ours, theirs))
    image, _ = folder_of(OTHERS["png RGB"], transform)[0]
    assert difference(image, expected(PHOTO)).max() == 0
    assert torch.equal(transform(PHOTO), image)


@pytest.mark.parametrize("layout", ["CHW", "HWC"])
@pytest.mark.parametrize("to_tensor", [[], [ours.ToTensor()]])
def test_the_usual_evaluation_pipeline_agrees_with_torchvisions(layout, to_tensor):
    steps = [ours.Resize(100), ours.CenterCrop(88), *to_tensor, ours.Normalize(MEAN, STD)]
    image, _ = folder_of(OTHERS["png RGB"], steps, layout=layout)[0]
    steps = [theirs.Resize(100), theirs.CenterCrop(88), theirs.ToTensor(), theirs.Normalize(MEAN, STD)]
    expected = theirs.Compose(steps)(PHOTO)
    expected = expected if layout == "CHW" else expected.permute(1, 2, 0)
    assert torch.equal(image, expected)


def coordinates(height, width):
    """An image whose pixels say where they are."""
    rows, columns = np.mgrid[1 : height + 1, 1 : width + 1]
    return Image.fromarray(np.stack([rows, columns, rows], -1).astype(np.uint8))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("RandomResizedCrop", [32]),
        ("RandomResizedCrop", [32, (0.5, 0.9), (0.5, 1)]),
        ("RandomCrop", [(80, 100), 6]),
        ("RandomCrop", [(100, 110), None, True]),
        ("RandomHorizontalFlip", [0.3]),
    ],
)
def test_random_choices_are_distributed_as_torchvisions(name, arguments):
    def edges(image):
        middle = np.array(image.shape[1:]) // 2
        return [*image[0, [0, middle[0], -1], middle[1]].tolist(), *image[1, middle[0], [0, -1]].tolist()]

    torch.manual_seed(0)
    picture, expected = coordinates(90, 120), getattr(theirs, name)(*arguments)
    dataset = folder_of(encoded(picture, "PNG"), getattr(ours, name)(*arguments))
    found = np.array([edges(dataset[0][0]) for _ in range(1500)])
    wanted = np.array([edges(functional.pil_to_tensor(expected(picture))) for _ in range(1500)])
    assert ks_2samp(found, wanted).pvalue.min() > 1e-3 and found.std(0).max() > 1


@pytest.mark.parametrize(
    "steps",
    [
        theirs.Compose([theirs.CenterCrop(50), theirs.ToTensor(), theirs.Normalize(MEAN, STD)]),
        [ours.CenterCrop(70), lambda image: image[:, 10:-10, 10:-10], ours.Normalize(MEAN, STD)],
        [theirs.ToPILImage(), lambda picture: picture.copy(), ours.CenterCrop(50), ours.Normalize(MEAN, STD)],
        ours.Compose([ours.CenterCrop(50), lambda image: image / 255, ours.Normalize(MEAN, STD)]),
    ],
)
def test_any_callable_works_among_the_steps(steps):
    expected = functional.normalize(functional.to_tensor(functional.center_crop(PHOTO, 50)), MEAN, STD)
    ((images, _),) = ringfeed.DataLoader(folder_of(OTHERS["png RGB"], steps), num_workers=1)
    torch.testing.assert_close(images[0], expected)
    torch.testing.assert_close(
        ringfeed.ImageFolder("root", steps, layout="HWC")[0][0].movedim(2, 0), expected
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ours.Resize(0), "1 to 65536"),
        (lambda: ours.Resize((1, 2, 3)), "size should be 1 or 2"),
        (lambda: ours.Resize(8, "cubic"), "interpolation"),
        (lambda: ours.RandomResizedCrop(8, scale=(1, 0.5)), "the lower first"),
        (lambda: ours.RandomCrop(8, 1, padding_mode="wrap"), "wrap"),
        (lambda: ours.RandomHorizontalFlip(50), "probability"),
        (lambda: ours.Normalize(0, 0), "not zero"),
        (lambda: [ours.Grayscale(), ours.Normalize(MEAN, STD)], "one mean"),
        (lambda: ours.Resize, "callable object"),
        (lambda: ours.RandomCrop(200), "121x163 is too small"),
        (lambda: ours.Resize(60000), "exceeds the limit"),
    ],
)
def test_a_transform_that_cannot_work_says_why(make, message):
    with pytest.raises((ValueError, TypeError, OSError), match=message):
        folder_of(OTHERS["png RGB"], make())[0]
