"""Opens the pickles of the first release, which name private modules that no longer exist.

Today's pickles name `ringfeed.X` or `ringfeed.transforms.X`, so nothing has to be added here after a move.
"""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

# Old pickles also name `_datasets`, `_loader` and `_pool`. Those packages call `find_class` themselves.
_MODULES = {
    f"ringfeed.{name}" for name in ("_crew", "_ledger", "_pipeline", "_shared_list", "_source", "_stats")
}
_REMOVED = {"Ledger", "Meter", "Pending", "Pipeline", "_channels_last"}


class Removed:
    """Holds the attributes of a private object, which the `__setstate__` of its owner reads or discards."""


def find_class(name: str) -> object:
    """The class that an old pickle means by `name`."""
    if name in _REMOVED:
        return Removed
    if name[:1].isupper():
        return getattr(sys.modules["ringfeed"], name)
    raise AttributeError(name)


class OldModules:
    """An entry of `sys.meta_path` that makes up each old module when a pickle asks for it."""

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _MODULES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = find_class
