"""`patch`, which makes torch's loaders ringfeed's as they are made.

It wraps `__init__` of torch's class and rebinds no name, so it does not matter how a program reached the
class. Copies and pickles do not call `__init__`, so those of a loader from before the patch stay torch's.
"""

import multiprocessing
from collections.abc import Callable
from functools import wraps
from typing import Any, Self
from weakref import WeakKeyDictionary

from .._common import import_hooks
from .._common.public import public
from .._loader.loader import DataLoader
from .._loader.options import OnError, OnMismatch, Options
from .patched_loader import PatchedLoader, Settings, is_patchable, patched_class

Init = Callable[..., None]

# While a `*_dataloader` hook runs, Lightning keeps `__init__` under the second name, and then puts that back.
_INIT_NAMES = ("__init__", "__old__init__")

_patches: list["Patch"] = []
"""The patches that have not been undone. The last is in force."""
_originals = WeakKeyDictionary[Init, Init]()
"""For each wrapper, the `__init__` that it wraps."""


def patch(
    *,
    compile: bool = False,
    on_error: OnError = "raise",
    max_skipped: int = 100,
    on_mismatch: OnMismatch = "raise",
    allow_duplicates: bool = False,
) -> "Patch":
    """Makes every `torch.utils.data.DataLoader` that is made from now on a `ringfeed.DataLoader`.

    This is for libraries that build their own loader, such as timm and Hugging Face's Trainer. It holds for
    subclasses too, in all threads, and in the processes that this one forks or `multiprocessing` starts. A
    subclass with its own iterator or `state_dict`, such as torchdata's `StatefulDataLoader`, is left as it
    is. So are ringfeed's loaders, and those that exist already. A later call replaces the options.

    Args:
        compile: Whether those loaders read their data sets as `ringfeed.compile` would give them.
            `loader.dataset` is still the data set that was passed.
        on_error, max_skipped, on_mismatch, allow_duplicates: The options of those loaders. `DataLoader`
            describes each.

    Returns:
        An object whose `undo()` ends the patch. So does the end of a `with` block on it.

    Example:
        >>> from torch.utils.data import DataLoader
        >>> with ringfeed.patch(on_error="skip"):
        ...     loader = DataLoader(range(6), batch_size=2)
        >>> isinstance(loader, ringfeed.DataLoader), loader.on_error
        (True, 'skip')
        >>> isinstance(DataLoader(range(6)), ringfeed.DataLoader)
        False
    """
    options = Options(on_error, max_skipped, on_mismatch, allow_duplicates)
    return Patch(Settings(options, bool(compile)))


@public
class Patch:
    """A call of `patch`, which is in force until it is undone or a later one replaces it."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        import_hooks.watch()
        _wrap_init()
        _patches.append(self)
        _tell_children()

    def undo(self) -> None:
        """Ends this patch. An earlier one is in force again, and the loaders that it made stay ringfeed's."""
        if self in _patches:
            _patches.remove(self)
        if not _patches:
            _unwrap_init()
        _tell_children()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def settings_in_force() -> Settings | None:
    return _patches[-1]._settings if _patches else None


def _wrap_init() -> None:
    from torch.utils.data import DataLoader as TorchLoader

    for name in _INIT_NAMES:
        init = vars(TorchLoader).get(name)
        if init is not None and init not in _originals:
            setattr(TorchLoader, name, _patching(init))


def _unwrap_init() -> None:
    """A wrapper that another library has wrapped in turn must stay. It does nothing without a patch."""
    from torch.utils.data import DataLoader as TorchLoader

    for name in _INIT_NAMES:
        init = vars(TorchLoader).get(name)
        if init is not None and init in _originals:
            setattr(TorchLoader, name, _originals[init])


def _patching(init: Init) -> Init:
    @wraps(init)
    def make_ringfeed(self: Any, *arguments: Any, **keywords: Any) -> None:
        kind: type = type(self)
        settings = settings_in_force()
        if settings is None or isinstance(self, DataLoader) or not is_patchable(kind):
            init(self, *arguments, **keywords)
            return
        # Lightning would record a plain assignment, and repeat it on the loader that it rebuilds.
        object.__setattr__(self, "__class__", patched_class(kind, settings))
        PatchedLoader.__init__(self, *arguments, **keywords)

    _originals[make_ringfeed] = init
    return make_ringfeed


class _Inherited:
    """Applies the patch in a process that is not forked, as that opens the pickle of its `Process`."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherit, (self._settings,)


def _inherit(settings: Settings) -> _Inherited:
    Patch(settings)
    return _Inherited(settings)


def _tell_children() -> None:
    """Each new `Process` takes a copy of this dict, which is how it gets the authentication key."""
    inherited = multiprocessing.current_process()._config  # type: ignore[attr-defined]
    if settings := settings_in_force():
        inherited["ringfeed_patch"] = _Inherited(settings)
    else:
        inherited.pop("ringfeed_patch", None)
