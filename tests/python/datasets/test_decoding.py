"""TIFF, GIF, PPM, rare kinds of JPEG and the places of the orientation, against Pillow."""

import io
import re
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

import ringfeed
from helpers.pictures import encoded, halved, photograph, put
from helpers.rare_images import exif_of, lossless_jpeg, png_chunk, sampled_jpeg, segment, tiled_tiff

PHOTO = photograph(0, 83, 61)
PIXELS = np.asarray(PHOTO)
GREY = PIXELS[..., 1]
DEEP = GREY.astype(np.uint16) * 256 + PIXELS[..., 0]
BITS = Image.fromarray(GREY > 120)
YCBCR = PHOTO.convert("YCbCr")
CLEAR = Image.merge("RGBA", [*PHOTO.split(), PHOTO.convert("L").rotate(180)])


def decoded(content, **options):
    put("root/class/image.jpg", content)
    return np.asarray(ringfeed.ImageFolder("root", layout="HWC", **options)[0][0])


def assert_close(image, picture, tolerance=0):
    expected = np.asarray(picture.convert("RGB"))
    assert image.shape == expected.shape
    assert np.abs(image.astype(int) - expected).max() <= tolerance


def opened(content):
    return Image.open(io.BytesIO(content))


def tiff(picture, compression="raw", **tags):
    numbers = {"fill_order": 266, "model": 262, "predictor": 317, "fax_options": 292, "orientation": 274}
    tags = {278: 16} | {numbers[name]: value for name, value in tags.items()}
    return encoded(picture.copy(), "TIFF", compression=compression, tiffinfo=tags)


def text_pnm(header, samples):
    return f"{header}\n{' '.join(map(str, samples.ravel()))}\n".encode()


def gif_on_screen(width, height, **options):
    """Its frame is 5 pixels from the left and 3 from the top."""
    content = encoded(PHOTO.quantize(32), "GIF", **options)
    content = content.replace(b",\0\0\0\0S\0", b",\5\0\3\0S\0", 1)
    return content[:6] + struct.pack("<HH", width, height) + content[10:]


MODES = {mode: PHOTO.convert(mode) for mode in ("1", "L", "P", "RGB")} | {
    "LA": CLEAR.convert("LA"),
    "PA": PHOTO.convert("P").convert("PA"),
    "RGBA": CLEAR,
    "RGBX": PHOTO.convert("RGBX"),
    "CMYK": Image.frombytes("CMYK", CLEAR.size, CLEAR.tobytes()),
    "I": Image.fromarray(GREY.astype(np.int32) * 2 - 100),
    "F": Image.fromarray(GREY.astype(np.float32) * 1.7 - 100),
}
LOSSLESS = ("raw", "tiff_lzw", "tiff_adobe_deflate", "packbits")
FAXES = ("tiff_ccitt", "group3", "group4")
EXACT = {
    **{f"tiff {mode} {method}": tiff(MODES[mode], method) for mode in MODES for method in LOSSLESS},
    **{f"tiff {method}": tiff(BITS, method) for method in FAXES},
    **{f"tiff long runs {method}": tiff(BITS.resize((6000, 20)), method) for method in FAXES},
    **{f"tiff group3 options {bits}": tiff(MODES["1"], "group3", fax_options=bits) for bits in (1, 4, 5)},
    "tiff low bits first": tiff(BITS, "group4", fill_order=2),
    **{f"tiff zero is white {mode}": tiff(MODES[mode], model=0) for mode in "1L"},
    **{f"tiff differences {mode}": tiff(MODES[mode], "tiff_lzw", predictor=2) for mode in ("RGB", "I")},
    "tiff float differences": tiff(MODES["F"], "tiff_adobe_deflate", predictor=3),
    "tiff big": encoded(PHOTO, "TIFF", big_tiff=True),
    "tiff pages": encoded(PHOTO, "TIFF", save_all=True, append_images=[PHOTO.rotate(9)]),
    "tiff tiles": tiled_tiff(PIXELS, {262: [2]}),
    "tiff planes": tiled_tiff(PIXELS, {262: [2]}, planar=True),
    "tiff deep colours": tiled_tiff(np.dstack([DEEP, DEEP[::-1], ~DEEP]), {262: [2]}),
    "tiff times alpha": tiled_tiff(np.asarray(CLEAR), {262: [2], 338: [1]}),
    **{f"gif {mode}": encoded(MODES[mode], "GIF") for mode in ("1", "L", "P", "RGBA")},
    "gif not interlaced": encoded(PHOTO, "GIF", interlace=False),
    "gif animated": encoded(PHOTO, "GIF", save_all=True, append_images=[PHOTO.rotate(9)]),
    "gif small frame": gif_on_screen(100, 70),
    "gif small clear frame": gif_on_screen(100, 70, transparency=7),
    "gif large frame": gif_on_screen(50, 50),
    **{f"pnm {mode}": encoded(MODES[mode], "PPM") for mode in ("1", "L", "RGB", "F")},
    "jpeg lossless grey": lossless_jpeg(GREY[..., None]),
    "jpeg lossless colours": lossless_jpeg(PIXELS),
    "pnm comments": b"P6\n# A comment of some length\n83 61 # and more\n255\n" + PIXELS.tobytes(),
    "pnm on one line": b"P5 83 61 255 " + GREY.tobytes(),
    "pnm 100 levels": b"P5\n83 61\n100\n" + (GREY % 101).tobytes(),
    "pnm deep colours": b"P6\n83 61\n1023\n" + (PIXELS.astype(int) * 4).astype(">u2").tobytes(),
    "pnm text bits": b"P1\n4 2\n0110\n1 0 0 0",
    "pnm text grey": text_pnm("P2 83 61 15", GREY // 16),
    "pnm text colours": text_pnm("P3 83 61 255 # A comment", PIXELS),
}

JPEG = encoded(PHOTO)
PROGRESSIVE = encoded(PHOTO, progressive=True)


def with_frame(content, place, replacement):
    """Replaces bytes of a baseline JPEG's frame header, counted from its marker."""
    start = content.index(b"\xff\xc0") + place
    return content[:start] + replacement + content[start + len(replacement) :]


def adobe(transform):
    return segment(0xEE, b"Adobe\0\x64\0\0\0\0" + bytes([transform]))


def without_tables(content):
    return content[: content.index(b"\xff\xc4")] + content[content.index(b"\xff\xda") :]


LINES = segment(0xDC, struct.pack(">H", PHOTO.height))
FACTORS = ["31", "33", "311111", "321111", "131111", "113131", "313131", "411111", "241111", "141211"]
FACTORS += ["112222", "122111", "221212", "411112", "412211", "31111131", "22111122", "12211121"]
CLOSE = {
    **{f"tiff jpeg {mode}": tiff(MODES[mode], "jpeg") for mode in ("L", "LA", "RGB", "RGBA", "CMYK")},
    **{f"tiff YCbCr {method}": tiff(YCBCR, method) for method in ("raw", "tiff_lzw", "jpeg")},
    **{f"jpeg factors {factors}": sampled_jpeg([*bytes.fromhex(factors)]) for factors in FACTORS},
    "jpeg factor 3 rgb": sampled_jpeg([0x31, 0x11, 0x11], header=adobe(0)),
    "jpeg factor 3 ycck": sampled_jpeg([0x31, 0x11, 0x11, 0x31], header=adobe(2)),
    "jpeg without tables": without_tables(JPEG),
    "jpeg factor 3 without tables": without_tables(with_frame(encoded(PHOTO.convert("L")), 11, b"\x31")),
    "jpeg extended": with_frame(JPEG, 1, b"\xc1"),
    "jpeg height twice": JPEG[:-2] + LINES + JPEG[-2:],
    "jpeg short adobe segment": JPEG[:2] + segment(0xEE, b"Adobe\0\x64") + JPEG[2:],
    "jpeg padded markers": re.sub(b"\xff[\xc4\xda\xd9]", lambda marker: b"\xff\xff" + marker[0], PROGRESSIVE),
    "jpeg zeros before its end": JPEG[:-2] + bytes(20) + JPEG[-2:],
    "jpeg factor 3 trailer": sampled_jpeg([0x31, 0x11, 0x11]) + b"what a phone appends",
}


@pytest.mark.parametrize("kind", EXACT | CLOSE)
def test_an_image_decodes_as_in_pillow(kind):
    content = (EXACT | CLOSE)[kind]
    assert_close(decoded(content), opened(content), 0 if kind in EXACT else 5)


@pytest.mark.parametrize(
    "content",
    [
        tiff(Image.fromarray(DEEP), "tiff_lzw", predictor=2),
        tiff(Image.fromarray(DEEP.astype(">u2"))),
        encoded(Image.fromarray(DEEP), "PPM"),
    ],
    ids=["little-endian tiff", "big-endian tiff", "pgm"],
)
def test_grey_of_sixteen_bits_is_scaled_to_eight(content):
    assert (decoded(content) == np.rint(DEEP / 257)[..., None]).all()


def test_cielab_gives_the_colours_that_pillow_interpolates_from_a_table():
    content = tiff(PHOTO.convert("LAB"))
    assert_close(decoded(content), opened(content), 8)


def test_a_jpeg_may_state_its_height_after_its_first_scan():
    late = with_frame(JPEG, 5, b"\0\0")[:-2] + LINES + JPEG[-2:]
    assert_close(decoded(late), opened(JPEG), 5)


UNSUPPORTED = {
    "arithmetic coding": with_frame(JPEG, 1, b"\xc9"),
    "hierarchical coding": with_frame(JPEG, 1, b"\xc5"),
    "JPEG-LS coding": with_frame(JPEG, 1, b"\xf7"),
    "12 bits a sample": with_frame(with_frame(JPEG, 4, b"\x0c"), 1, b"\xc1"),
    "16 bits a sample": with_frame(with_frame(JPEG, 4, b"\x10"), 1, b"\xc3"),
    "2 components": sampled_jpeg([0x11, 0x11]),
    "sampling factors that do not divide each other": sampled_jpeg([0x31, 0x21, 0x11]),
    "over 100 scans": PROGRESSIVE[:-2]
    + 100 * PROGRESSIVE[PROGRESSIVE.rindex(b"\xff\xda") : -2]
    + b"\xff\xd9",
    "a frame with no palette": b"GIF89a\1\0\1\0\0\0\0,\0\0\0\0\1\0\1\0\0\2\2\x44\1\0;",
    "LZMA compression": tiled_tiff(PIXELS, {262: [2], 259: [34925]}),
    "64-bit floating-point grey": tiled_tiff(GREY[..., None].astype(float), {262: [1], 339: [3]}),
    "3 bands that are not colours": tiled_tiff(PIXELS, {262: [1], 338: [0, 0]}),
    "13 channels": tiled_tiff(GREY[..., None].repeat(13, 2), {262: [1]}),
    "subsampled YCbCr": tiled_tiff(PIXELS, {262: [6]}),
}


@pytest.mark.parametrize("feature", UNSUPPORTED)
def test_a_feature_that_is_not_supported_is_named_and_not_called_damage(feature):
    with pytest.raises(OSError, match=rf"image.jpg: .* not supported \({feature}\); convert it"):
        decoded(UNSUPPORTED[feature])


def with_zeros(content):
    return content[:100] + bytes(50) + content[150:]


HALVED = ["tiff RGB raw", "tiff P tiff_lzw", "gif P", "pnm RGB", "pnm text grey", "jpeg factors 311111"]
BAD = {
    **{f"half {kind}": (halved((EXACT | CLOSE)[kind]), "damaged .*cut short") for kind in HALVED},
    "jpeg that ends early": (sampled_jpeg([0x31, 0x11, 0x11])[:-30] + b"\xff\xd9", "damaged"),
    "jpeg with no height": (with_frame(JPEG, 5, b"\0\0"), "damaged"),
    "zeros in deflate": (with_zeros(EXACT["tiff RGB tiff_adobe_deflate"]), "damaged"),
    "zeros in a fax": (with_zeros(EXACT["tiff group4"]), "damaged"),
    "pnm above its maximum": (b"P2 2 1 15 3 16", "damaged"),
    "huge tiles": (tiled_tiff(PIXELS, {262: [2], 322: [1 << 30]}), "damaged"),
    "huge tiff": (tiled_tiff(PIXELS, {262: [2], 256: [1 << 30]}), "exceeds the limit"),
    "huge gif": (gif_on_screen(60000, 60000), "exceeds the limit"),
    "huge pnm": (b"P6\n60000 60000\n255\n", "exceeds the limit"),
    "another format": (encoded(PHOTO, "QOI"), "in the format QOI; convert it"),
}


@pytest.mark.parametrize("kind", BAD)
def test_a_bad_file_is_an_error_with_its_path(kind):
    content, message = BAD[kind]
    with pytest.raises(OSError, match=f"root/class/image.jpg: .*{message}"):
        decoded(content)


@pytest.mark.parametrize(
    "text",
    ["P1 is urgent", "P2 10 20 30 items", "P5 2023 12 25 notes", "GIF89a is a format", "II* and MM"],
)
def test_text_that_starts_like_an_image_is_none(text):
    with pytest.raises(OSError, match="it is not a JPEG, PNG, WebP, BMP, TIFF, GIF or PPM image"):
        decoded(text.encode())


def test_changed_bytes_give_an_image_or_an_error(capfd):
    random, errors = np.random.default_rng(0), 0
    put("root/class/image.jpg", b"")
    dataset = ringfeed.ImageFolder("root", exif_rotate=True)
    for content in (EXACT | CLOSE).values():
        for _ in range(5):
            changed = np.frombuffer(content, np.uint8).copy()
            # Headers are at the start or at the end.
            changed[random.integers(-200, 200, 2) % len(changed)] ^= np.uint8(1 << random.integers(3))
            put("root/class/image.jpg", changed.tobytes())
            try:
                assert len(dataset[0][0]) == 3
            except OSError as error:
                assert "panic" not in str(error)
                errors += 1
    assert errors > 60 and "panic" not in capfd.readouterr().err


SIDEWAYS, UPRIGHT, SILENT = exif_of(3, b"\6"), exif_of(3, b"\1"), exif_of(3, b"\6", tag=296)
PREFIX = b"Exif\0\0"
XMP = b'<rdf:Description tiff:Orientation="8"/>'
RAW_PROFILE = f"\nexif\n      33\n{(PREFIX + SIDEWAYS[:9]).hex()}\n{SIDEWAYS[9:].hex()}\n".encode()
PNG = encoded(PHOTO, "PNG")


def jpeg_with(*contents):
    return JPEG[:2] + b"".join(segment(0xE1, content) for content in contents) + JPEG[2:]


def png_with(kind, content, place=33):
    return PNG[:place] + png_chunk(kind, content) + PNG[place:]


TURNED = {
    "jpeg long": jpeg_with(PREFIX + exif_of(4, b"\6")),
    "jpeg signed": jpeg_with(PREFIX + exif_of(8, b"\6")),
    "jpeg fraction": jpeg_with(PREFIX + exif_of(5, struct.pack("<II", 12, 2))),
    "jpeg float": jpeg_with(PREFIX + exif_of(11, struct.pack("<f", 6))),
    "jpeg two values": jpeg_with(PREFIX + exif_of(3, b"\6\0\1", count=2)),
    "jpeg two prefixes": jpeg_with(PREFIX * 2 + SIDEWAYS),
    "jpeg in two parts": jpeg_with(PREFIX + SIDEWAYS[:12], PREFIX + SIDEWAYS[12:]),
    "jpeg first of two": jpeg_with(b"other", PREFIX + SIDEWAYS, PREFIX + UPRIGHT),
    "jpeg xmp": encoded(PHOTO, xmp=XMP),
    "jpeg xmp element": encoded(PHOTO, xmp=b"<tiff:Orientation>5</tiff:Orientation>", exif=PREFIX + SILENT),
    "jpeg exif and xmp": encoded(PHOTO, xmp=XMP, exif=PREFIX + SIDEWAYS),
    "png after the pixels": png_with(b"eXIf", SIDEWAYS, -12),
    "png prefix": png_with(b"eXIf", PREFIX + SIDEWAYS),
    "png text": png_with(b"tEXt", b"exif\0" + SIDEWAYS),
    "png raw profile": png_with(b"tEXt", b"Raw profile type exif\0" + RAW_PROFILE),
    "png packed profile": png_with(b"zTXt", b"Raw profile type exif\0\0" + zlib.compress(RAW_PROFILE), -12),
    "png xmp": png_with(b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + XMP),
    "png packed xmp": png_with(b"iTXt", b"XML:com.adobe.xmp\0\1\0en\0\0" + zlib.compress(XMP), -12),
    # Pillow takes one prefix off as it saves.
    "webp prefix": encoded(PHOTO, "WEBP", lossless=True, exif=PREFIX * 2 + SIDEWAYS),
    "webp xmp": encoded(PHOTO, "WEBP", lossless=True, xmp=XMP),
}
NOT_TURNED = {
    "jpeg upright despite xmp": encoded(PHOTO, xmp=XMP, exif=PREFIX + UPRIGHT),
    "jpeg text value": jpeg_with(PREFIX + exif_of(2, b"6\0", count=2)),
    "jpeg out of range": jpeg_with(PREFIX + exif_of(3, b"\6\1")),
}


@pytest.mark.filterwarnings("ignore:Metadata Warning")
@pytest.mark.parametrize("kind", TURNED | NOT_TURNED)
def test_the_orientation_is_found_wherever_pillow_finds_it(kind):
    content, tolerance = (TURNED | NOT_TURNED)[kind], 5 if "jpeg" in kind else 0
    upright = ImageOps.exif_transpose(opened(content))
    assert (upright.size != PHOTO.size) == (kind in TURNED)
    assert_close(decoded(content, exif_rotate=True), upright, tolerance)
    assert_close(decoded(content), opened(content), tolerance)


@pytest.mark.parametrize("exif_rotate", [False, True])
def test_a_tiff_is_turned_once_whether_asked_or_not(exif_rotate):
    by_tag = [tiff(PHOTO, "tiff_lzw", orientation=orientation) for orientation in range(1, 9)]
    for content in [*by_tag, encoded(PHOTO, "TIFF", tiffinfo={700: XMP})]:
        picture = ImageOps.exif_transpose(opened(content)) if exif_rotate else opened(content)
        assert_close(decoded(content, exif_rotate=exif_rotate), picture)
