"""Ordinary JPEGs decode to the very pixels that Pillow gives, whole and cropped."""

import io
import struct

import numpy as np
import pytest
from PIL import Image

import ringfeed
from helpers.pictures import encoded, photograph, put
from ringfeed import transforms

SUBSAMPLINGS = {"grey": "4:4:4", "4:4:4": "4:4:4", "4:2:2": "4:2:2", "4:4:0": "4:2:2", "4:2:0": "4:2:0"}
# Chroma of one or two samples across is upsampled in another way, and 16 pixels fill an MCU.
SMALL_SIZES = [(width, height) for width in (1, 2, 3, 4, 5, 16, 17) for height in (1, 2, 3, 16, 17)]


def picture(random, width, height):
    """A photograph, noise, or noise in saturated colours."""
    kind = random.integers(3)
    if kind == 0:
        return photograph(int(random.integers(100)), width, height)
    noise = random.integers(0, 256, (height, width, 3), np.uint8)
    return Image.fromarray(noise if kind == 1 else noise // 128 * 255)


def halved_down(content):
    """Pillow writes no 4:4:0. The blocks of a 4:2:2 file make one if its sides and factors are swapped."""
    start = content.index(b"\xff\xc0\0\x11\x08") + 5
    height, width = struct.unpack_from(">HH", content, start)
    return content[:start] + struct.pack(">HH", width, height) + b"\3\1\x12" + content[start + 7 :]


def random_jpeg(random, kind, size):
    content = encoded(
        picture(random, *size).convert("L" if kind == "grey" else "RGB"),
        quality=int(random.choice([1, 100, *random.integers(1, 101, 4)])),
        subsampling=SUBSAMPLINGS[kind],
        optimize=bool(random.integers(2)),
        restart_marker_blocks=int(random.choice([0, 0, 1, 5])),
    )
    return halved_down(content) if kind == "4:4:0" else content


def folder_of_jpegs(kind, sizes):
    """Writes a file of each size, and returns Pillow's pixels for them."""
    random, images = np.random.default_rng(0), []
    for number, size in enumerate(sizes):
        content = random_jpeg(random, kind, size)
        put(f"root/class/{number:03}.jpg", content)
        images.append(np.asarray(Image.open(io.BytesIO(content)).convert("RGB")))
    return images


@pytest.mark.parametrize("kind", SUBSAMPLINGS)
def test_a_whole_image_has_pillows_pixels(kind):
    images = folder_of_jpegs(kind, SMALL_SIZES + np.random.default_rng(1).integers(1, 120, (60, 2)).tolist())
    dataset = ringfeed.ImageFolder("root", layout="HWC")
    for number, expected in enumerate(images):
        np.testing.assert_array_equal(np.asarray(dataset[number][0]), expected, f"image {number}")


@pytest.mark.parametrize("kind", SUBSAMPLINGS)
def test_a_crop_has_pillows_pixels(kind):
    random = np.random.default_rng(1)
    images = folder_of_jpegs(kind, random.integers(48, 120, (20, 2)).tolist())
    for height, width in random.integers(1, 49, (8, 2)).tolist():
        dataset = ringfeed.ImageFolder("root", transforms.CenterCrop((height, width)), layout="HWC")
        for number, whole in enumerate(images):
            top, left = round((whole.shape[0] - height) / 2), round((whole.shape[1] - width) / 2)
            expected = whole[top : top + height, left : left + width]
            np.testing.assert_array_equal(np.asarray(dataset[number][0]), expected, f"image {number}")
