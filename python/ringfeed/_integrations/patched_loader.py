"""The classes that `patch` gives to torch's loaders.

Each derives from the class that the program named and from ringfeed's, which then comes just before torch's
in the order of methods. The settings belong to the class, so a framework that calls `type(loader)` to rebuild
a loader keeps them, whatever arguments it passes and whether or not the patch is still in force.
"""

import copyreg
import inspect
from dataclasses import asdict
from functools import cache, wraps
from typing import Any, ClassVar, NamedTuple, Self

from .._backend import backend
from .._loader.loader import DataLoader
from .._loader.options import Options


class Settings(NamedTuple):
    """The arguments of `patch`."""

    options: Options
    compiles: bool


def is_patchable(kind: type) -> bool:
    """Whether ringfeed's iterator would make this class's batches, and ringfeed's state describe them."""
    if hasattr(kind, "state_dict"):
        return False
    for subclass in kind.__mro__[: kind.__mro__.index(backend.Loader)]:
        own = vars(subclass)
        if "_get_iterator" in own and "_get_iterator" not in _names_used_by(own["_get_iterator"]):
            return False
        # Some classes start the inherited iterator in `__init__`, and only draw from it in `__iter__`.
        if "__iter__" in own and not {"__iter__", "_get_iterator"} & _names_used_by(*own.values()):
            return False
    return True


def _names_used_by(*members: Any) -> set[str]:
    """The attributes and globals that the functions among `members` name."""
    functions = [inspect.unwrap(member) for member in members if inspect.isfunction(member)]
    codes = [function.__code__ for function in functions if inspect.isfunction(function)]
    for code in codes:
        codes += filter(inspect.iscode, code.co_consts)
    return {name for code in codes for name in code.co_names}


class PatchedLoader(DataLoader[Any]):
    """ringfeed's loader, with a patch's options as its defaults."""

    _ringfeed_original: ClassVar[type]
    """The class that the program named."""
    _ringfeed_settings: ClassVar[Settings]

    def __new__(cls, *_: Any, **__: Any) -> Self:
        # A subclass may call torch's `__init__` by name, or have its own `__setstate__`.
        loader = super().__new__(cls)
        PatchedLoader.__setstate__(loader, asdict(cls._ringfeed_settings.options))
        return loader

    # Lightning passes the attributes that this signature names.
    @wraps(DataLoader.__init__)  # type: ignore[misc]
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        # Torch's loader has no `shuffle`, so subclasses use the name for attributes and methods of their own.
        own = {name: value for name, value in vars(self).items() if name == "shuffle"}
        super().__init__(*arguments, **(asdict(self._ringfeed_settings.options) | keywords))
        del vars(self)["shuffle"]
        vars(self).update(own)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__setstate__({"_pending": None} | attributes)


def _state_without_progress(loader: PatchedLoader) -> Any:
    """Stands for a subclass's own `__getstate__`, which may return all of the loader's attributes."""
    state: Any = loader._ringfeed_original.__getstate__(loader)  # type: ignore[call-arg]
    if not isinstance(state, dict) or "_tracker" not in state:
        return state
    ours = DataLoader.__getstate__(loader)
    left_out = vars(loader).keys() - ours.keys()
    kept = {name: value for name, value in state.items() if name not in left_out}
    return kept | {"_iterator": None, "_pending": ours["_pending"]}


@cache
def patched_class(original: Any, settings: Settings) -> type[PatchedLoader]:
    namespace: dict[str, Any] = {
        "__module__": original.__module__,
        "__qualname__": original.__qualname__,
        "__doc__": original.__doc__,
        "_ringfeed_original": original,
        "_ringfeed_settings": settings,
        "_ringfeed_compiles": settings.compiles,
    }
    if original.__getstate__ is not object.__getstate__:
        namespace["__getstate__"] = _state_without_progress
    bases = (PatchedLoader,) if original is backend.Loader else (original, PatchedLoader)
    metaclass: type = type(original)
    kind: type[PatchedLoader] = _picklable(metaclass)(original.__name__, bases, namespace)
    return kind


@cache
def _picklable(metaclass: type) -> Any:
    """A metaclass whose classes are pickled as a recipe, since pickle would not find them by name."""
    derived = type("PatchedClass", (metaclass,), {})
    copyreg.pickle(derived, _recipe)
    return derived


def _recipe(kind: Any) -> Any:
    if "_ringfeed_original" not in vars(kind):
        # The program has derived this class from a patched one.
        return kind.__qualname__
    settings = kind._ringfeed_settings
    return _patched_loader_class, (kind._ringfeed_original, asdict(settings.options), settings.compiles)


def _patched_loader_class(original: type, options: dict[str, Any], compiles: bool) -> type[PatchedLoader]:
    return patched_class(original, Settings(Options(**options), compiles))


# Pickles name no private module, so that modules can move.
_patched_loader_class.__module__ = "ringfeed"
