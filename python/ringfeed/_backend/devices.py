"""Copies batches to one of torch's devices."""

import copy
from collections.abc import Callable, MutableMapping
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple

import torch


class _Copy(NamedTuple):
    """A batch whose tensors are on their way."""

    batch: Any
    tensors: list[torch.Tensor]
    done: Any
    """The event that follows their copies."""


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """`value` with `change` applied to each part that has a `to` method, as a tensor has."""
    if hasattr(type(value), "to"):
        return change(value)
    if isinstance(value, MutableMapping):
        mapping = copy.copy(value)
        mapping.update({key: _mapped(item, change) for key, item in value.items()})
        return mapping
    if isinstance(value, list | tuple):
        items = [_mapped(item, change) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if is_dataclass(value) and not isinstance(value, type):
        record = copy.copy(value)
        for field in fields(value):
            object.__setattr__(record, field.name, _mapped(getattr(value, field.name), change))
        return record
    return value


def streams_of(device: torch.device) -> Any:
    """Torch's module for the streams of `device`, or None if it has none."""
    return torch.get_device_module(device) if device.type in ("cuda", "xpu") else None


class DeviceCopier:
    """Copies on a stream of its own, so that a batch arrives while the model works on the one before."""

    def __init__(self, device: Any) -> None:
        self.device = torch.device(device)
        self._streams = streams_of(self.device)
        # This fails here, and not in a thread, if there is no such device. It also gives the device's index.
        self.device = torch.empty(0, device=self.device).device
        self._side = self._streams and self._streams.Stream(self.device)
        self.wants_pinned = self._streams is not None

    def start(self, batch: Any) -> _Copy:
        """Starts the copies of a batch's tensors. Any thread may call it."""
        tensors = []

        def copy_tensor(value: Any) -> Any:
            if not isinstance(value, torch.Tensor) or value.layout != torch.strided or not value.is_cpu:
                return value
            tensors.append(value.to(self.device, non_blocking=True))
            return tensors[-1]

        if not self._streams:
            return _Copy(batch, [], None)
        with self._streams.stream(self._side):
            return _Copy(_mapped(batch, copy_tensor), tensors, self._side.record_event())

    def finish(self, started: _Copy) -> Any:
        """The batch, ready for the caller's current stream."""
        if started.done is not None:
            current = self._streams.current_stream(self.device)
            current.wait_event(started.done)
            for tensor in started.tensors:
                # Otherwise a later copy could be given this memory while the model still reads it.
                tensor.record_stream(current)
        # Objects that move themselves do so on that stream, since their tensors cannot be reached.
        return _mapped(started.batch, lambda value: value.to(self.device))
