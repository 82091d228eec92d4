"""Valid image files of kinds that Pillow reads, but cannot write."""

import itertools
import struct
import zlib

import numpy as np


def segment(marker: int, content: bytes) -> bytes:
    return struct.pack(">BBH", 0xFF, marker, len(content) + 2) + content


def _difference(step: int) -> str:
    """Its size in four bits, and then its digits."""
    size = abs(step).bit_length()
    return f"{size:04b}" + (f"{step if step > 0 else step + 2**size - 1:0{size}b}" if size else "")


def _jpeg(marker: int, size: tuple[int, int], factors: list[int], bits: str, header: bytes = b"") -> bytes:
    bits += "1" * (-len(bits) % 8)
    names = range(1, len(factors) + 1)
    components = b"".join(bytes([name, factor, 0]) for name, factor in zip(names, factors, strict=True))
    selection = [1, 0, 0] if marker == 0xC3 else [0, 63, 0]
    parts = [
        b"\xff\xd8" + header,
        segment(0xDB, b"\0" + b"\x08" * 64),
        segment(marker, struct.pack(">BHHB", 8, *size, len(factors)) + components),
        # A difference's size has a code of four bits, and the end of a block has one of one bit.
        segment(0xC4, bytes([0, 0, 0, 0, 12, *[0] * 12, *range(12), 0x10, 1, *[0] * 15, 0])),
        segment(0xDA, bytes([len(factors), *(byte for name in names for byte in (name, 0)), *selection])),
        int(bits, 2).to_bytes(len(bits) // 8, "big").replace(b"\xff", b"\xff\0"),
        b"\xff\xd9",
    ]
    return b"".join(parts)


def sampled_jpeg(factors: list[int], header: bytes = b"") -> bytes:
    """A baseline JPEG of flat blocks. A factor of 0x31 samples a component 3 times across and once down."""
    height, width = 45, 77
    across, down = max(factor >> 4 for factor in factors), max(factor & 15 for factor in factors)
    blocks = [place for place, factor in enumerate(factors) for _ in range((factor >> 4) * (factor & 15))]
    if len(factors) == 1:
        across, down, blocks = 1, 1, [0]
    random, last, bits = np.random.default_rng(0), [0] * len(factors), ""
    for place in blocks * -(-width // (8 * across)) * -(-height // (8 * down)):
        level = int(random.integers(-60, 60))
        bits += _difference(level - last[place]) + "0"
        last[place] = level
    return _jpeg(0xC0, (height, width), factors, bits, header)


def lossless_jpeg(pixels: np.ndarray) -> bytes:
    """Each pixel is predicted by the one to its left, and the first of a row by the one above."""
    steps = np.diff(pixels.astype(int), axis=1, prepend=0)
    steps[:, 0] = np.diff(steps[:, 0], axis=0, prepend=128)
    bits = "".join(map(_difference, steps.ravel().tolist()))
    return _jpeg(0xC3, (len(pixels), pixels.shape[1]), [0x11] * pixels.shape[2], bits)


def tiled_tiff(pixels: np.ndarray, tags: dict[int, list[int]], planar: bool = False) -> bytes:
    """A big-endian TIFF of deflated tiles, from an array of shape [height, width, channels]."""
    height, width, channels = pixels.shape
    padded = np.pad(pixels, [(0, -height % 16), (0, -width % 32), (0, 0)])
    planes = np.split(padded.astype(pixels.dtype.newbyteorder(">")), channels if planar else 1, 2)
    corners = itertools.product(planes, range(0, height, 16), range(0, width, 32))
    tiles = [zlib.compress(plane[top : top + 16, left : left + 32].tobytes()) for plane, top, left in corners]
    *offsets, end = itertools.accumulate(map(len, tiles), initial=8)
    layout = {256: [width], 257: [height], 258: [8 * pixels.itemsize] * channels, 259: [8], 277: [channels]}
    layout |= {284: [1 + planar], 322: [32], 323: [16], 324: offsets, 325: [*map(len, tiles)]}
    values, entries = b"", b""
    for tag, numbers in sorted((layout | tags).items()):
        value_or_place = numbers[0] if len(numbers) == 1 else end + len(values)
        entries += struct.pack(">HHII", tag, 4, len(numbers), value_or_place)
        values += struct.pack(f">{len(numbers)}I", *numbers)
    directory = struct.pack(">H", len(entries) // 12) + entries + bytes(4)
    return b"MM\0*" + struct.pack(">I", end + len(values)) + b"".join(tiles) + values + directory


def png_chunk(kind: bytes, content: bytes) -> bytes:
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))


def exif_of(kind: int, value: bytes, count: int = 1, tag: int = 274) -> bytes:
    """Little-endian EXIF data with one tag of the given type."""
    place = value.ljust(4, b"\0") if len(value) <= 4 else struct.pack("<I", 26)
    return b"II*\0" + struct.pack("<IHHHI", 8, 1, tag, kind, count) + place + bytes(4) + value
