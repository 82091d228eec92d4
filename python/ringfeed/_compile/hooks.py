"""Steps into Pillow's, torchvision's, timm's and `datasets`' classes while a compiled data set is read.

Hooks on the classes find a step wherever the user's code keeps it, and leave the user's objects as they are.
They are put in when a process first reads such a sample. In any other thread and at any other time they only
pass the call on.
"""

import sys
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, TypeVar

from .._inspect.libraries import HOOKED, VERSION_1, VERSION_2, exported
from .lowering import NAMES, PRESETS, TIMM
from .observer import Observer
from .reading import Reading, current

T = TypeVar("T")

_module_count = 0


def _hook(kind: type | None, name: str, handler: Callable[..., Any]) -> None:
    """Has `handler` called in place of a method, with that method before its arguments."""
    if kind is None or getattr(kind, name, None) is None or getattr(kind, name) in HOOKED:
        return
    plain = getattr(kind, name)

    @wraps(plain)
    def hook(*arguments: Any, **options: Any) -> Any:
        if current.reading is None:
            return plain(*arguments, **options)
        return handler(plain, *arguments, **options)

    HOOKED[hook] = plain
    setattr(kind, name, hook)


def _decode(handler: Callable[..., Any], plain: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    call = partial(handler, plain, *arguments, **options)
    observer = current.reading and current.reading.observer
    return observer.decoded(partial(plain, *arguments, **options), call) if observer else call()


def _install() -> None:
    if exported("PIL.Image", "open"):
        from PIL import ImageFile

        from .lazy_image import convert_file, decode_feature

        _hook(ImageFile.ImageFile, "convert", partial(_decode, convert_file))
        _hook(
            exported("datasets.features.image", "Image"), "decode_example", partial(_decode, decode_feature)
        )
    if exported(VERSION_1, "Compose"):
        from .running import call_step, call_timm_change

        _hook(exported(VERSION_2, "Transform"), "__call__", call_step)
        _hook(exported("timm.data.auto_augment", "AugmentOp"), "__call__", call_timm_change)
        for module in (VERSION_1, TIMM, PRESETS):
            for name in (*NAMES, "Lambda"):
                _hook(exported(module, name), "__call__", call_step)


def read_compiled(
    programs: dict[int, Any], read: Callable[..., T], *arguments: Any, observer: Observer | None = None
) -> T:
    """Calls `read` with the hooks at work. No lazy image is left afterwards.

    The caller keeps `programs` from one call to the next. They refer to the data set's transforms.
    """
    global _module_count
    if current.reading is not None:
        return current.reading.within(read, *arguments)
    if _module_count != len(sys.modules):
        _install()
        _module_count = len(sys.modules)
    reading = Reading(programs, observer)
    try:
        current.reading = reading
        result = read(*arguments)
    finally:
        current.reading = None
    for reference in reading.lazy_images:
        if (image := reference()) is not None:
            image.load()
    return result
