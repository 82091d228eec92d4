"""Carries the attributes of a pipeline's routine over a restart."""

import io
import pickle
import zlib
from contextlib import suppress
from types import NoneType
from typing import Any

import numpy as np

# What is pickled after every step has to be small, unless the class asks for it.
_SMALL_BYTES = 64_000
_TOTAL_BYTES = 1_000_000


class _Limited(io.BytesIO):
    """A file in memory that raises `OverflowError` beyond `limit` bytes."""

    limit = 0

    def write(self, data: Any, /) -> int:
        if self.tell() + memoryview(data).nbytes > self.limit:
            raise OverflowError
        return super().write(data)


def _pickled(value: Any, limit: int) -> bytes | None:
    """The pickle of `value`, or None if that is larger than `limit` or cannot be made."""
    if type(value) in (int, float, bool, NoneType):
        return pickle.dumps(value)
    file = _Limited()
    file.limit = limit
    try:
        pickle.dump(value, file, protocol=5)
    except Exception:
        return None
    return file.getvalue()


def _outline(value: Any) -> tuple[int, int]:
    """What is quick to see of a large value."""
    return id(value), len(value) if isinstance(value, (list, dict, set, bytearray)) else 0


def _checksum(value: Any) -> int:
    is_in_memory = type(value) is np.ndarray and value.flags.writeable and not value.dtype.hasobject
    return zlib.crc32(value.ravel("K").view(np.uint8)) if is_in_memory else 0


class Attributes:
    """Saves the small attributes that steps have changed, and notices if they change a large one."""

    def __init__(self, instance: Any) -> None:
        """Notes the attributes of `instance`, which has just been set up."""
        self._instance, self._saves = instance, 0
        self._chosen: list[str] | None = getattr(instance, "saved_attributes", None)
        self._lost: str | None = None
        # Each attribute as it would be if the instance were made again.
        self._small: dict[str, bytes] = {}
        self._large: dict[str, tuple[tuple[int, int], int]] = {}
        if self._chosen is None:
            for name, value in self._values().items():
                self._note(name, value)

    def _values(self) -> dict[str, Any]:
        if self._chosen is not None:
            return {name: getattr(self._instance, name) for name in self._chosen}
        # This has the slots too, if there are any.
        state: Any = object.__getstate__(self._instance) or {}
        return dict((state[0] or {}) | state[1] if isinstance(state, tuple) else state)

    def _note(self, name: str, value: Any) -> None:
        self._large.pop(name, None)
        # A model is callable, and slow to pickle however small it is.
        if not callable(value) and (pickled := _pickled(value, _SMALL_BYTES)):
            self._small[name] = pickled
        else:
            self._large[name] = _outline(value), _checksum(value)

    def set(self, name: str, value: Any) -> None:
        """Calls the instance's `set`. What that changes follows from the parameters, and is not saved."""
        before = self._values()
        self._instance.set(name, value)
        for attribute, now in self._values().items():
            if self._chosen is None and (attribute not in before or before[attribute] is not now):
                self._note(attribute, now)

    def save(self) -> bytes:
        self._saves += 1
        changed = self._changed() if self._lost is None else {}
        return pickle.dumps((self._lost, changed)) if changed or self._lost else b""

    def _changed(self) -> dict[str, bytes]:
        changed, room = {}, _TOTAL_BYTES
        for name, value in self._values().items():
            if name in self._large:
                outline, checksum = self._large[name]
                # Reading a large array takes long, so it is done ever less often.
                is_due = self._saves.bit_count() == 1
                if outline == _outline(value) and (not is_due or checksum == _checksum(value)):
                    continue
            pickled = _pickled(value, min(room, _SMALL_BYTES) if self._chosen is None else room)
            if pickled is None:
                self._lost = name
                return {}
            if name in self._large or pickled != self._small.get(name):
                self._large.pop(name, None)
                changed[name], room = pickled, room - len(pickled)
        return changed

    def restore(self, saved: bytes) -> None:
        if not saved:
            return
        lost, changed = "saved_attributes", {}
        with suppress(pickle.UnpicklingError):
            lost, changed = pickle.loads(saved)
        if lost is not None:
            raise RuntimeError(
                f"it cannot go on after a restart: its steps had changed `{lost}`, which is too large to "
                "save or cannot be pickled; give the class `saved_attributes`, a list of the names that "
                "must survive (up to 1 MB), which is empty if the results depend on none"
            )
        for name, pickled in changed.items():
            setattr(self._instance, name, pickle.loads(pickled))
