"""Libraries' global settings that programs often make, and that a forked worker would inherit."""

import sys
from contextlib import suppress
from importlib import import_module
from typing import Any

_ATTRIBUTES = [("PIL.ImageFile", "LOAD_TRUNCATED_IMAGES"), ("PIL.Image", "MAX_IMAGE_PIXELS")]

Settings = list[tuple[str, str, Any]]
"""Each one's module, name and value."""


def present_settings() -> Settings:
    settings = [
        (module, name, getattr(sys.modules[module], name))
        for module, name in _ATTRIBUTES
        if module in sys.modules
    ]
    if torch := sys.modules.get("torch"):
        # The type itself could not be unpickled on a node without torch.
        settings.append(("torch", "default_dtype", str(torch.get_default_dtype()).removeprefix("torch.")))
    return settings


def apply(settings: Settings) -> None:
    """Imports the libraries too, if the node has them. Otherwise each worker would have to."""
    for module, name, value in settings:
        with suppress(ImportError):
            library = import_module(module)
            if module == "torch":
                library.set_default_dtype(getattr(library, value))
            else:
                setattr(library, name, value)
