"""Images, arrays, shards and Parquet files, as the tools that people use write them."""

import io
import json
import struct
import tarfile
import zlib
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from sklearn.datasets import load_digits, load_sample_images

NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


@cache
def _photographs():
    return [Image.fromarray(pixels) for pixels in load_sample_images().images]


def photograph(number=0, width=160, height=120):
    """A different part of a real photograph for each number."""
    left, top = 7 * number % 200, 5 * number % 100
    return _photographs()[number % 2].resize((width, height), box=(left, top, left + 400, top + 300))


def encoded(picture, kind="JPEG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def halved(content):
    return content[: len(content) // 2]


def put(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content)
    return Path(path)


def photo_folder(root="photos", count=24, **size):
    for number in range(count):
        put(f"{root}/class-{number % 3}/{number:03}.jpg", encoded(photograph(number, **size), quality=90))
    return Path(root)


def digits():
    """scikit-learn's, as PNG files and their labels."""
    data = load_digits()
    pictures = map(Image.fromarray, (data.images * 15).astype(np.uint8))
    return [encoded(picture, "PNG") for picture in pictures], data.target.tolist()


def huge_png(side):
    """A few bytes that declare a square of `side` pixels."""

    def chunk(kind, content):
        return (
            struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))
        )

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(bytes(99))) + chunk(b"IEND", b"")


def write_shard(path, members, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w", **options) as shard:
        for name, content in members:
            (info := tarfile.TarInfo(name)).size = len(content)
            shard.addfile(info, io.BytesIO(content))
    return Path(path)


def write_hub_parquet(path, files, labels, names, row_group_size=100, **options):
    """The schema and the metadata with which Hugging Face stores images and their classes."""
    images = [file and {"bytes": file, "path": f"{number}.png"} for number, file in enumerate(files)]
    features = {"image": {"_type": "Image"}, "label": {"names": names, "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(
        pa.table({"image": images, "label": labels}, metadata=metadata), path, row_group_size, **options
    )
    return Path(path)
