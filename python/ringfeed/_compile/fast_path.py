"""Finds out, batch by batch, whether Rust can make a data set's default batch alone."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset, default_collate

from .._common.pickling import dumps
from .._common.proxy import unwrapped
from .._native import UNNAMED, NativeBatch, Part, WorkerHandle, gather
from .checks import agree, unnoticed
from .libraries import has_original_methods
from .lowering import Unrecognised
from .parts import Layout, Located, layout_maker
from .watch import Watch

_CHECKED_ROWS = 8
# A `ConcatDataset` may have thousands of small parts.
_MOST_CHECKS_OF_A_CLASS = 8


class Plan:
    """What is known of a data set that holds its own samples."""

    def __init__(self, dataset: Any, *, is_exact: bool, should_check: bool) -> None:
        self.dataset, self.watch = dataset, Watch()
        self.layout: Layout | None = None
        self.reason = "its samples are read by Python code that Rust does not know"
        """Why `layout` is None, if it is."""
        if not (make := layout_maker(type(dataset))):
            return
        try:
            layout = make(dataset, self.watch, is_exact=is_exact)
            if should_check and layout.is_in_memory:
                self._check(layout, is_exact=is_exact)
            self.layout = layout
        except Exception as error:
            self.reason = str(error) if isinstance(error, Unrecognised) else f"Rust cannot read it ({error})"

    def _check(self, layout: Layout, *, is_exact: bool) -> None:
        """Makes a small batch in both ways."""
        rows, generator = (
            np.linspace(0, len(self.dataset) - 1, _CHECKED_ROWS, dtype=int).tolist(),
            torch.default_generator,
        )
        with unnoticed():
            generator.manual_seed(0)
            batch = _gathered(layout.locate(rows), is_random=True)
            if not (batch and (ours := batch.read_here(torch.from_numpy))):
                raise Unrecognised("Rust cannot make a batch of its samples")
            fetch = getattr(self.dataset, "__getitems__", None)
            theirs = default_collate(fetch(rows) if fetch else [self.dataset[row] for row in rows])
            has_same_draws = np.array_equal(batch.torch_state(), generator.get_state())  # type: ignore[arg-type]
            if not (has_same_draws and agree(ours[0], theirs, is_exact=is_exact)):
                raise Unrecognised("Rust and Python disagreed on a test batch")


def _gathered(located: Located | None, *, is_random: bool) -> NativeBatch | None:
    if located is None:
        return None
    state = torch.default_generator.get_state().numpy() if is_random else None
    return gather(*located, state, default_collate, dumps)


def _is_plain(dataset: Any, base: type) -> bool:
    """Whether `dataset` reads its samples as `base` does."""
    kind = type(dataset)
    reads_alike = all(
        getattr(kind, name, None) is getattr(base, name, None) for name in ("__getitem__", "__getitems__")
    )
    return (
        issubclass(kind, base)
        and reads_alike
        and has_original_methods(dataset, ("__getitem__", "__getitems__"))
    )


def _listed(indices: Any) -> list[Any] | None:
    if type(indices) is list:
        return indices
    if type(indices) in (np.ndarray, torch.Tensor):
        return indices.tolist() if indices.ndim == 1 else None
    return list(indices) if type(indices) in (tuple, range) else None


def _chosen(indices: Any, rows: list[Any]) -> list[Any] | None:
    """The items at `rows` of a `Subset`'s indices."""
    if type(indices) in (list, tuple, range):
        return list(map(indices.__getitem__, rows))
    are_plain = type(indices) in (np.ndarray, torch.Tensor) and all(type(row) is int for row in rows)
    return _listed(indices[rows]) if are_plain else None


def members(dataset: Any, is_compiled: bool) -> list[tuple[Any, bool]]:
    """The data sets that hold the samples of `dataset`, each with whether it is compiled."""
    inner = unwrapped(dataset)
    is_compiled |= inner is not dataset
    if _is_plain(inner, Subset):
        return members(inner.dataset, is_compiled)
    if _is_plain(inner, ConcatDataset):
        return [member for part in inner.datasets for member in members(part, is_compiled)]
    return [(inner, is_compiled)]


class FastPath:
    """Follows `Subset` and `ConcatDataset` for each batch, and keeps a plan for each data set behind them."""

    def __init__(self, dataset: Any, is_compiled: bool) -> None:
        self._dataset, self._is_compiled = dataset, is_compiled
        self._plans: dict[tuple[int, bool], Plan] = {}
        self._kinds: dict[type, type | None] = {}
        """For each class that was met, `Subset` or `ConcatDataset` if it reads as that does."""
        self._checks = Counter[type]()
        self._is_random = False
        """Whether any of the plans draws random numbers."""

    @classmethod
    def of(cls, dataset: Any, is_compiled: bool) -> Self | None:
        """The fast path of a data set, unless Rust knows none of the classes that hold its samples."""
        kinds = {type(member) for member, _ in members(dataset, is_compiled)}
        return cls(dataset, is_compiled) if any(map(layout_maker, kinds)) else None

    def is_whole(self) -> bool:
        return all(self.plan(*member).layout for member in members(self._dataset, self._is_compiled))

    def plan(self, dataset: Any, is_compiled: bool) -> Plan:
        """The plan for one of the `members`, as it is now."""
        plan = self._plans.get((id(dataset), is_compiled))
        if plan is None or plan.watch.has_changed():
            self._checks[type(dataset)] += plan is None
            should_check = plan is not None or self._checks[type(dataset)] <= _MOST_CHECKS_OF_A_CLASS
            plan = Plan(dataset, is_exact=not is_compiled, should_check=should_check)
            self._plans[id(dataset), is_compiled] = plan
            self._is_random |= bool(plan.layout and plan.layout.is_random)
        return plan

    def batch(
        self, indices: Any, seed: Callable[[], None] | None, worker: WorkerHandle | None
    ) -> NativeBatch | None:
        try:
            rows = _listed(indices)
            located = self._locate(self._dataset, rows, self._is_compiled) if rows else None
        except (IndexError, TypeError):
            # Read one by one, a strange index gets its proper error.
            return None
        if located and seed and self._is_random:
            seed()
        if located and worker:
            # The first sample is read for its shape, and is to blame if that hangs.
            worker.begin(UNNAMED)
        return _gathered(located, is_random=self._is_random)

    def _locate(self, dataset: Any, rows: list[Any], is_compiled: bool) -> Located | None:
        inner = unwrapped(dataset)
        is_compiled |= inner is not dataset
        if type(inner) not in self._kinds:
            self._kinds[type(inner)] = next(
                (base for base in (Subset, ConcatDataset) if _is_plain(inner, base)), None
            )
        kind = self._kinds[type(inner)]
        if kind is Subset:
            chosen = _chosen(inner.indices, rows)
            return self._locate(inner.dataset, chosen, is_compiled) if chosen else None
        if kind is ConcatDataset:
            return self._locate_in_turn(inner, rows, is_compiled)
        layout = self.plan(inner, is_compiled).layout
        return layout.locate(rows) if layout else None

    def _locate_in_turn(self, dataset: Any, rows: list[Any], is_compiled: bool) -> Located | None:
        ends, positions = dataset.cumulative_sizes, dict[int, list[int]]()
        for position, row in enumerate(rows):
            if not (type(row) is int or isinstance(row, np.integer)) or row < 0:
                return None
            positions.setdefault(bisect_right(ends, row), []).append(position)
        parts: list[Any] = [None] * len(rows)
        own_rows = list(rows)
        for number, group in positions.items():
            start = ends[number - 1] if number else 0
            located = self._locate(dataset.datasets[number], [rows[at] - start for at in group], is_compiled)
            if located is None:
                return None
            found: list[Part] = located[0] * (len(group) // len(located[0]))
            for position, part, row in zip(group, found, located[1], strict=True):
                parts[position], own_rows[position] = part, row
        return parts, own_rows
