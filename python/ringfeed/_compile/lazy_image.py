"""A Pillow image whose crops, flips, resizing and warps are recorded, and done in Rust when needed."""

import io
import re
import weakref
from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np
from PIL import Image, ImageFile

from .._inspect.libraries import exported
from .._native import Held, Picture, Step
from .reading import current

_MODES = {1: "L", 3: "RGB"}
_CONVERSIONS = {"L": Step('{"Grayscale": {"channels": 1}}'), "RGB": Step('{"Convert": {"ToRgb": {}}}')}
# For each of Pillow's ways to transpose: whether it swaps the axes, then flips across, and then flips down.
_MIRRORS = {
    Image.Transpose.FLIP_LEFT_RIGHT: (False, True, False),
    Image.Transpose.FLIP_TOP_BOTTOM: (False, False, True),
    Image.Transpose.ROTATE_90: (True, False, True),
    Image.Transpose.ROTATE_180: (False, True, True),
    Image.Transpose.ROTATE_270: (True, True, False),
    Image.Transpose.TRANSPOSE: (True, False, False),
    Image.Transpose.TRANSVERSE: (True, True, True),
}
# Pillow adds these chunks of a PNG to an image's `info` as it loads the pixels, if they come after those.
_METADATA = re.compile(b"eXIf|tEXt|zTXt|iTXt")


def _channels_first(image: Any) -> Any:
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def _loaded(file: bytes) -> Any:
    image = Image.open(io.BytesIO(file))
    image.load()
    return image


def _repair(picture: Picture) -> None:
    """Has Pillow decode a JPEG in which Rust has found damage."""
    picture.set_decoded(_channels_first(_loaded(picture.file() or b"")))


def settled(picture: Picture) -> Picture:
    """The picture with its steps done."""
    while (result := picture.settled()) is None:
        _repair(picture)
    return result


def pixels_of(picture: Picture) -> Any:
    if (pixels := picture.render()) is None:
        _repair(picture)
        return picture.render()
    return pixels


def _real_image(picture: Picture) -> Image.Image:
    return Image.frombytes(_MODES[picture.channels], picture.size[::-1], pixels_of(picture))


def _recorded(record: Callable[..., Picture | None]) -> Any:
    """Makes a method of `LazyImage`. Pillow's own runs if `record` gives None or rejects its arguments."""

    @wraps(record)
    def method(self: "LazyImage", *arguments: Any, **options: Any) -> Any:
        try:
            self.use()
            picture = record(self, *arguments, **options)
        except (KeyError, OverflowError, TypeError, ValueError):
            picture = None
        if picture is not None:
            return lazy_image(picture, self.info)
        self.load()
        return getattr(self, record.__name__)(*arguments, **options)

    return method


class LazyImage(Image.Image):
    """It turns into a plain `Image` as soon as anything needs its pixels."""

    picture: Picture
    _uses = 0

    def use(self) -> Picture:
        """The picture for one more image that is made from this one. Its steps are done only once."""
        self._uses += 1
        if self._uses == 2 and self.picture.has_steps:
            self.picture = settled(self.picture)
        return self.picture

    def load(self) -> Any:
        self.im = _real_image(self.picture).im
        return self.load()

    @property
    def im(self) -> Any:
        self.load()
        return self.im

    @im.setter
    def im(self, core: Any) -> None:
        del self.picture
        vars(self).pop("_uses", None)
        self.__class__ = Image.Image  # type: ignore[assignment]
        self.im = core

    def close(self) -> None:
        self.im = None
        self.close()

    def __eq__(self, other: object) -> bool:
        self.load()
        return self == other

    def __reduce_ex__(self, protocol: Any) -> Any:
        self.load()
        return self.__reduce_ex__(protocol)

    @_recorded
    def copy(self) -> Picture:
        return self.picture

    @_recorded
    def convert(self, mode: str) -> Picture:
        return converted(self.picture, mode)

    @_recorded
    def crop(self, box: Any) -> Picture | None:
        left, top, right, bottom = box
        return self.picture.cropped((top, left), (bottom - top, right - left))

    @_recorded
    def resize(self, size: Any, resample: int = Image.Resampling.BICUBIC) -> Picture | None:
        width, height = size
        return self.picture.resized((height, width), resample)

    @_recorded
    def transpose(self, method: Image.Transpose) -> Picture | None:
        return self.picture.mirrored(*_MIRRORS[method])

    @_recorded
    def transform(
        self, size: Any, method: int, data: Any, resample: int = 0, *, fillcolor: Any = None
    ) -> Picture | None:
        (width, height), channels = size, self.picture.channels
        if method not in (Image.Transform.AFFINE, Image.Transform.PERSPECTIVE):
            return None
        matrix = [*data[:6], 0, 0] if method == Image.Transform.AFFINE else list(data[:8])
        if channels == 1 and type(fillcolor) is int:
            fillcolor = (fillcolor,)
        if fillcolor is not None and (type(fillcolor) is not tuple or len(fillcolor) != channels):
            return None
        return self.picture.warped((height, width), matrix, resample, ((fillcolor or (0,)) * 3)[:3])

    @_recorded
    def point(self, lut: Any) -> Picture | None:
        if type(lut) is not list or len(lut) != 256 * self.picture.channels:
            return None
        return self.picture.looked_up(bytes(lut) * (3 // self.picture.channels))


def lazy_image(picture: Picture, info: dict[Any, Any]) -> Image.Image:
    """Makes a `LazyImage`, which gets its pixels at the latest when the reading of its sample ends."""
    image: Any = Image.Image()
    image._mode, image._size, image.info = _MODES[picture.channels], picture.size[::-1], info.copy()
    image.picture, image.__class__ = picture, LazyImage
    if current.reading:
        current.reading.lazy_images.append(weakref.ref(image))
    return image  # type: ignore[no-any-return]


def converted(picture: Picture, mode: str) -> Picture:
    return picture if mode == _MODES[picture.channels] else picture.after([_CONVERSIONS[mode]], None)[0]


class _PutOffLoad:
    """Takes the place of `load` in an opened file that Rust has taken over."""

    def __init__(self, image: Any, picture: Picture, file: bytes) -> None:
        self._image, self.picture, self._file = weakref.ref(image), picture, file

    def __call__(self) -> Any:
        image: Any = self._image()
        real = _real_image(self.picture) if image.mode in _CONVERSIONS else _loaded(self._file)
        del image.load
        image.im, image.palette, image.readonly = real.im, real.palette, 0
        return image.load()


def put_off_picture(image: Any) -> Picture | None:
    """The picture of an opened file that Rust has taken over, unless its pixels have been asked for since."""
    put_off = getattr(image, "__dict__", {}).get("load")
    return put_off.picture if isinstance(put_off, _PutOffLoad) else None


def picture_of_file(image: Any) -> Picture | None:
    """Takes over the decoding of a file that Pillow has opened and not loaded, if Rust gives the same pixels.

    The image then behaves as a loaded one, so its file may be closed.
    """
    if picture := put_off_picture(image):
        return picture
    is_png = type(image) is exported("PIL.PngImagePlugin", "PngImageFile")
    if not (is_png or type(image) is exported("PIL.JpegImagePlugin", "JpegImageFile")):
        return None
    if not image.tile or image.decoderconfig or image.fp is None or "transparency" in image.info:
        return None
    image.fp.seek(0)
    file = image.fp.read()
    if is_png and (image.is_animated or _METADATA.search(file, file.rfind(b"IDAT"))):
        return None
    picture = Picture.of_file(file, 1 if image.mode == "L" else 3)
    if picture is None or picture.size != image.size[::-1]:
        return None
    if image._exclusive_fp:
        image.fp.close()
    image.tile, image.fp, image.load = [], None, _PutOffLoad(image, picture, file)
    return picture


def picture_of_image(image: Image.Image) -> Picture | None:
    """The picture of a grey or RGB image. For an image that has its pixels, it is blank until `filled`."""
    if type(image) is LazyImage:
        return image.use()
    is_file = isinstance(image, ImageFile.ImageFile)
    if image.mode not in _CONVERSIONS or not (is_file or type(image) is Image.Image):
        return None
    picture = picture_of_file(image) if is_file else None
    return picture or Picture.blank(image.size[::-1], len(image.mode), Held.PILLOW, False)


def filled(picture: Picture, image: Image.Image) -> Picture:
    """Gives a blank picture its pixels. Of a large image that is cropped first, only the crop is copied."""
    if (box := picture.needed_box()) is None:
        return picture
    return picture.filled(_channels_first(image if box == (0, 0, *image.size) else image.crop(box)))


def loaded_picture(path: Any) -> Picture | None:
    """The picture that torchvision's loader gives of a file."""
    with open(path, "rb") as file:
        image = Image.open(file)
        if picture := picture_of_file(image):
            return picture
        rgb = image.convert("RGB")
    return (picture := picture_of_image(rgb)) and filled(picture, rgb)


def convert_file(plain: Callable[..., Any], image: Any, *arguments: Any, **options: Any) -> Any:
    """The hook of `convert` for an opened file."""
    mode = [*arguments, *options.values()]
    is_wanted = mode == ["RGB"] or (mode == ["L"] and image.mode in _CONVERSIONS)
    if is_wanted and options.keys() <= {"mode"} and (picture := picture_of_file(image)):
        return lazy_image(converted(picture, mode[0]), image.info)
    return plain(image, *arguments, **options)


def decode_feature(
    plain: Callable[..., Any], feature: Any, value: Any, *arguments: Any, **options: Any
) -> Any:
    """The hook of `decode_example` for an image of Hugging Face's `datasets`, which would load it at once."""
    try:
        image = Image.open(value["path"] if value["bytes"] is None else io.BytesIO(value["bytes"]))
    except Exception:
        return plain(feature, value, *arguments, **options)
    is_upright = image.format == "JPEG" and Image.ExifTags.Base.Orientation not in image.getexif()  # type: ignore[attr-defined]
    if not (feature.decode and is_upright and picture_of_file(image)):
        image.close()
        return plain(feature, value, *arguments, **options)
    return image.convert(feature.mode) if feature.mode and feature.mode != image.mode else image
