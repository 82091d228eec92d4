"""Fits ringfeed into Accelerate and Lightning, whether they are imported before it or after.

The patches change nothing for loaders and samplers that are not ringfeed's.
"""

import sys
import warnings
from functools import cache
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

# For each module of a framework: the module in `_integrations`, and its function, that patches it.
_PATCHES = {
    "accelerate.accelerator": ("accelerate", "patch"),
    "lightning.fabric.utilities.distributed": ("lightning", "patch_samplers"),
    "lightning_fabric.utilities.distributed": ("lightning", "patch_samplers"),
    "lightning.fabric.fabric": ("lightning", "patch_fabric"),
    "lightning_fabric.fabric": ("lightning", "patch_fabric"),
    "lightning.pytorch.trainer.connectors.data_connector": ("lightning", "patch_connector"),
    "pytorch_lightning.trainer.connectors.data_connector": ("lightning", "patch_connector"),
    "lightning.pytorch.loops.fit_loop": ("lightning", "patch_checkpoints"),
    "pytorch_lightning.loops.fit_loop": ("lightning", "patch_checkpoints"),
}


@cache
def watch() -> None:
    """Patches the frameworks that are imported already, and those that will be."""
    sys.meta_path.insert(0, _PatchingFinder())
    for name in _PATCHES.keys() & sys.modules.keys():
        _patch(sys.modules[name])


def _patch(module: ModuleType) -> None:
    ours, function = _PATCHES[module.__name__]
    try:
        # Each patch looks up all that it needs before it changes anything.
        getattr(import_module(f"ringfeed._integrations.{ours}"), function)(module)
    except AttributeError as error:
        warnings.warn(f"ringfeed does not support this version of {module.__name__}: {error}", stacklevel=2)


class _PatchingFinder:
    """Lets the other finders do the work, and patches a module once it has run."""

    def __init__(self) -> None:
        self._searching: set[str] = set()

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name not in _PATCHES or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec = find_spec(name)
        finally:
            self._searching.remove(name)
        if spec and spec.loader:
            spec.loader = _PatchingLoader(spec.loader)  # type: ignore[assignment]
        return spec


class _PatchingLoader:
    """Wraps a module's own loader, and patches the module once it has run."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        _patch(module)
