"""Notices when something that a plan was made from has changed. It is asked for every batch or sample."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .._backend import backend


class Watch:
    def __init__(self) -> None:
        self._namespaces: list[dict[str, Any]] = []
        self._copies: list[dict[str, Any]] = []
        self._probes: list[tuple[Callable[[], Any], Any]] = []
        self._attributes: list[tuple[dict[str, Any], str, Any]] = []

    def result_of(self, probe: Callable[[], Any]) -> None:
        self._probes.append((probe, probe()))

    def attribute(self, holder: Any, name: str) -> Any:
        """Returns an attribute, and watches for another object in its place."""
        namespace = vars(holder)
        self._attributes.append((namespace, name, namespace.get(name)))
        return namespace.get(name)

    def settings_of(self, step: Any) -> None:
        """Watches all attributes of a step, and what their lists, dicts and arrays hold."""
        self._namespaces.append(vars(step))
        self._copies.append(self._copied(vars(step)))

    def _copied(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._copied(item) for key, item in value.items()}
        if type(value) is list:
            return list(map(self._copied, value))
        if isinstance(value, np.ndarray):
            self.result_of(value.tobytes)
        elif backend.TENSOR and isinstance(value, backend.TENSOR):
            self.result_of(value.tolist)  # type: ignore[attr-defined]
        return value

    def has_changed(self) -> bool:
        for namespace, name, value in self._attributes:
            if namespace.get(name) is not value:
                return True
        try:
            return self._namespaces != self._copies or any(
                probe() != result for probe, result in self._probes
            )
        except (RuntimeError, ValueError):
            # An array has been compared with what stood in its place.
            return True
