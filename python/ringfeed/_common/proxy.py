"""An object that stands for another."""

from typing import Any


class Proxy:
    """Has the class of the object that it wraps, and gets and sets that object's attributes."""

    __slots__ = ("__weakref__", "_wrapped")
    _wrapped: Any

    def __init__(self, wrapped: Any) -> None:
        object.__setattr__(self, "_wrapped", wrapped)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._wrapped.__class__  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        # The wrapped object's own way to copy itself would leave the proxy out.
        if name in ("_wrapped", "__deepcopy__"):
            raise AttributeError(name)
        return getattr(self._wrapped, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._wrapped, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._wrapped, name)

    def __dir__(self) -> list[str]:
        return dir(self._wrapped)


def unwrapped(value: Any) -> Any:
    """What `value` stands for if it is a `Proxy`, and otherwise `value`."""
    return value._wrapped if issubclass(type(value), Proxy) else value
