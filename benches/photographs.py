"""The photographs that the image benchmarks read."""

import io
import random

import numpy as np
import numpy.typing as npt
import skimage.data
from common import TARGET
from PIL import Image
from sklearn.datasets import load_sample_images

FOLDER = TARGET / "photographs"
FILES = 2048
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def originals() -> list[npt.NDArray[np.uint8]]:
    """The photographs that scikit-learn and scikit-image ship."""
    names = "astronaut", "chelsea", "coffee", "rocket"
    return [*load_sample_images().images, *(getattr(skimage.data, name)() for name in names)]


def jpeg(picture: Image.Image, size: int) -> bytes:
    """At the quality that comes closest to `size` bytes."""

    def encoded(quality: int) -> bytes:
        picture.save(file := io.BytesIO(), "JPEG", quality=quality)
        return file.getvalue()

    return min(map(encoded, range(88, 100)), key=lambda content: abs(len(content) - size))


def make_folder() -> None:
    """Writes different parts of the photographs at 500x375 to `FOLDER`, unless they are there."""
    if len(list(FOLDER.glob("*/*"))) == FILES:
        return
    arrays = originals()
    draw = random.Random(0)
    for number in range(FILES):
        photograph = Image.fromarray(arrays[number % len(arrays)])
        width = min(photograph.width, photograph.height * 4 // 3) * draw.uniform(0.8, 1)
        left, top = (
            draw.uniform(0, photograph.width - width),
            draw.uniform(0, photograph.height - width * 0.75),
        )
        part = photograph.resize((500, 375), box=(left, top, left + width, top + width * 0.75))
        path = FOLDER / f"class-{number % 16}" / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(jpeg(part, 80_000))
