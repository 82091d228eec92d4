"""The images that a compiled data set hands to the user's code, from good files and bad ones."""

import copy
import os
import pickle
import threading
import warnings

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageFile, ImageFilter, ImageOps, PngImagePlugin
from torch.utils.data import DataLoader as TorchLoader
from torch.utils.data import Subset
from torchvision import datasets as sets
from torchvision import transforms as v1
from torchvision.transforms import v2

import ringfeed
from helpers.loaders import Made
from helpers.pictures import encoded, halved, photo_folder, photograph, put
from helpers.recipes import Own, Views, assert_same, epoch, in_python, usual

RECIPE = usual()


@pytest.fixture
def paths():
    return sorted(photo_folder().glob("*/*"))


def drawn_on(image):
    ImageDraw.Draw(image).line((0, 0, 50, 50), "red")
    return image


def with_pixel_set(image):
    image.load()[3, 4] = (1, 2, 3)
    return image


def as_thumbnail(image):
    image.thumbnail((30, 30))
    return image


USES = {
    "array": np.array,
    "filter": lambda image: image.filter(ImageFilter.GaussianBlur(1)),
    "draw": drawn_on,
    "pixel": with_pixel_set,
    "thumbnail": as_thumbnail,
    "copy": lambda image: (drawn_on(image.copy()), copy.copy(image), copy.deepcopy(image)),
    "pickle": lambda image: pickle.loads(pickle.dumps(image)),
    "equality": lambda image: (image == image.crop(), image.copy() == image.rotate(180)),
    "info": lambda image: (image.resize((9, 9)).info, image.mode, image.getbands(), image.format),
    "exif": ImageOps.exif_transpose,
    "transposes": lambda image: [image.transpose(way) for way in Image.Transpose],
    "rotations": lambda image: [
        image.rotate(30),
        image.rotate(90, expand=True),
        image.rotate(9, fillcolor="red"),
        image.rotate(9, fillcolor=77),
    ],
    "crops": lambda image: [
        image.crop((-5, 3, 300, 40)),
        image.crop((1.4, 2.6, 30.5, 40)),
        image.crop((3, 3, 3, 9)),
    ],
    "resizes": lambda image: (
        [image.resize((33, 20), way) for way in Image.Resampling] + [image.resize((9, 9), box=(0, 0, 40, 40))]
    ),
    "modes": lambda image: (
        [image.convert(mode) for mode in ("L", "RGB", "RGBA", "1", "HSV")]
        + [image.convert("L").convert("RGB")]
    ),
    "tables": lambda image: [
        ImageOps.invert(image),
        ImageOps.solarize(image.convert("L")),
        image.point(lambda value: value // 2),
    ],
    "functions": lambda image: v1.functional.to_tensor(
        v2.functional.resized_crop(v1.functional.hflip(image), 2, 3, 40, 50, [20, 20])
    ),
    "tiles": lambda image: v1.TenCrop(20)(v1.ColorJitter((1.3, 1.3))(image.resize((70, 70)))),
    "save": lambda image: encoded(image, "PNG"),
}


@pytest.mark.parametrize("use", USES)
def test_the_users_own_code_gets_the_pixels_that_it_got(use):
    exif = Image.Exif()
    exif[274] = 6
    path = put("photo.jpg", encoded(photograph(), exif=exif))
    dataset = Made(1, lambda _: USES[use](Image.open(path).convert("RGB")))
    with warnings.catch_warnings(action="error"):
        assert_same(ringfeed.compile(dataset)[0], dataset[0])


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize("mode", ["RGB", "L", "P"])
def test_an_opened_file_can_still_be_used_after_it_was_converted_and_closed(kind, mode):
    path = put("photo", encoded(photograph().convert("L" if (kind, mode) == ("JPEG", "P") else mode), kind))

    def read(_):
        with open(path, "rb") as file, Image.open(file) as image:
            first = image.convert("RGB")
        return (
            first,
            image.convert("L"),
            image.convert("RGB"),
            np.asarray(image),
            image.getpalette(),
            as_thumbnail(image).size,
        )

    assert_same(ringfeed.compile(Made(1, read))[0], read(0))


def test_an_unknown_step_gets_a_plain_image_and_what_follows_is_in_rust_again(paths):
    seen = []
    recipe = v1.Compose(
        [
            v1.Resize(40),
            lambda image: seen.append(type(image)) or image,
            usual(),
            v1.Lambda(lambda image: seen.append(type(image)) or image),
        ]
    )
    dataset = sets.ImageFolder("photos", recipe)
    assert_same(epoch(ringfeed.compile(dataset)), epoch(dataset, TorchLoader))
    assert set(seen) == {Image.Image, torch.Tensor}
    assert in_python(ringfeed.compile(dataset)) == ["<lambda>", "Lambda"]


def test_other_threads_and_later_code_meet_nothing_lazy(paths):
    kinds, kept = [], []

    def look():
        kinds.append(type(v1.Resize(8)(Image.open(paths[0]).convert("RGB"))))

    def read(_):
        (thread := threading.Thread(target=look)).start()
        thread.join()
        kept.append(Image.open(paths[0]).convert("RGB"))

    ringfeed.compile(Made(1, read))[0]
    look()
    assert [*kinds, type(kept[0])] == [Image.Image] * 3


def png_with_bad_text():
    (text := PngImagePlugin.PngInfo()).add_text("note", "sound")
    return encoded(photograph(), "PNG", pnginfo=text).replace(b"sound", b"wrong")


def odd_files():
    photo, jpeg = photograph(), encoded(photograph())
    middle = len(jpeg) * 2 // 3
    return {
        "progressive.jpg": encoded(photo, progressive=True),
        "cmyk.jpg": encoded(photo.convert("CMYK")),
        "grey.jpg": encoded(photo.convert("L")),
        "damaged.jpg": jpeg[:middle] + bytes(99) + jpeg[middle + 300 :],
        "bad codes.jpg": jpeg[:middle] + b"\xff\x00" * 9 + jpeg[middle:],
        "png named.jpg": encoded(photo, "PNG"),
        "alpha.png": encoded(Image.merge("RGBA", [*photo.split(), photo.convert("L")]), "PNG"),
        "palette.png": encoded(photo.convert("P"), "PNG"),
        "bits.png": encoded(photo.convert("1"), "PNG"),
        "deep.png": encoded(Image.fromarray(np.asarray(photo.convert("L")).astype(np.uint16) * 3), "PNG"),
        "photo.webp": encoded(photo, "WEBP"),
        "photo.bmp": encoded(photo, "BMP"),
        "photo.tif": encoded(photo, "TIFF"),
    }


@pytest.mark.parametrize("batch_size", [1, 5])
def test_every_kind_of_file_has_pillows_pixels(batch_size):
    files = [put(f"photos/class/{name}", content) for name, content in odd_files().items()]
    for make in lambda: sets.ImageFolder("photos", usual()), lambda: Own(files, Views(usual(), usual())):
        assert_same(
            epoch(ringfeed.compile(make()), batch_size=batch_size), epoch(make(), TorchLoader, batch_size)
        )


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "content",
    [halved(encoded(photograph())), halved(encoded(photograph(), "PNG")), b"", None, png_with_bad_text()],
    ids=["cut", "cut png", "empty", "gone", "bad text"],
)
def test_a_bad_file_raises_or_is_skipped_as_before(content, workers, paths):
    plain = sets.ImageFolder("photos", usual())
    paths[5].unlink() if content is None else paths[5].write_bytes(content)
    errors, epochs = [], []
    for dataset in ringfeed.compile(plain), plain:
        with pytest.raises(OSError, match="sample 5") as raised:
            epoch(dataset, num_workers=workers)
        errors.append((raised.type, str(raised.value).splitlines()[-1]))
        with pytest.warns(match="sample 5"):
            epochs.append(epoch(dataset, num_workers=workers, on_error="skip"))
    assert errors[0] == errors[1]
    assert_same(*epochs)


@pytest.mark.parametrize("place", [8, 11])
def test_a_file_that_hangs_is_named_and_skipped(place, paths):
    dataset = ringfeed.compile(sets.ImageFolder("photos", usual()))
    paths[place].unlink()
    os.mkfifo(paths[place])
    loader = ringfeed.DataLoader(dataset, 8, num_workers=1, timeout=2, on_error="skip")
    with pytest.warns(match=f"sample {place}"):
        assert [len(labels) for _, labels in loader] == [8, 7, 8]


def test_pillows_settings_and_the_users_handlers_hold(paths, monkeypatch):
    paths[0].write_bytes(halved(paths[0].read_bytes()))

    def careful(index):
        try:
            image = Image.open(paths[index]).convert("RGB")
        except OSError:
            image = Image.new("RGB", (50, 50))
        return RECIPE(image)

    assert_same(epoch(ringfeed.compile(Made(24, careful))), epoch(Made(24, careful)))
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    folder = sets.ImageFolder("photos", usual())
    assert_same(epoch(ringfeed.compile(folder)), epoch(folder))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(Image.DecompressionBombError):
        epoch(ringfeed.compile(Subset(folder, range(1, 9))))
