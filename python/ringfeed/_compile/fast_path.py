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
from .._datasets.mix import Mix, is_plain_mix, located_in_parts
from .._inspect.libraries import has_original_methods
from .._native import UNNAMED, NativeBatch, WorkerHandle, gather
from .checks import agree, unnoticed
from .lowering import Unrecognised
from .parts import Layout, Located, Way, layout_maker
from .watch import Watch

_CHECKED_ROWS = 8
# A `ConcatDataset` may have thousands of small parts.
_MOST_CHECKS_OF_A_CLASS = 8


class Plan:
    """What is known of a data set that holds its own samples."""

    def __init__(self, dataset: Any, way: Way, *, should_check: bool) -> None:
        self.dataset, self.watch = dataset, Watch()
        self.layout: Layout | None = None
        self.reason = "its samples are read by Python code that Rust does not know"
        """Why `layout` is None, if it is."""
        if not (make := layout_maker(type(dataset))):
            return
        try:
            layout = make(dataset, self.watch, way)
            if should_check and layout.is_in_memory:
                self._check(layout, way)
            self.layout = layout
        except Exception as error:
            self.reason = str(error) if isinstance(error, Unrecognised) else f"Rust cannot read it ({error})"

    def _check(self, layout: Layout, way: Way) -> None:
        """Makes a small batch in both ways. Rust may refuse a rare draw, so it gets a second try."""
        rows = np.linspace(0, len(self.dataset) - 1, _CHECKED_ROWS, dtype=int).tolist()
        fetch = None if way.is_single else getattr(self.dataset, "__getitems__", None)
        with unnoticed():
            for seed in range(2):
                torch.default_generator.manual_seed(seed)
                batch = _gathered(layout.locate(rows), is_random=True)
                if batch and (ours := batch.read_here(torch.from_numpy)):
                    break
            else:
                raise Unrecognised(layout.failure)
            theirs = default_collate(fetch(rows) if fetch else [self.dataset[row] for row in rows])
            has_same_draws = np.array_equal(batch.torch_state(), torch.get_rng_state())  # type: ignore[arg-type]
            if not (has_same_draws and agree(ours[0], theirs, is_exact=not way.is_compiled)):
                raise Unrecognised("Rust and Python disagreed on a test batch")


def _gathered(located: Located | None, *, is_random: bool) -> NativeBatch | None:
    if located is None:
        return None
    state = torch.default_generator.get_state().numpy() if is_random else None
    return gather(*located, state, None, default_collate, dumps)


def _is_plain(dataset: Any, base: type) -> bool:
    """Whether `dataset` reads its samples as `base` does."""
    if base is Mix:
        return is_plain_mix(dataset)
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


def _entered(dataset: Any, way: Way) -> tuple[Any, Way]:
    inner = unwrapped(dataset)
    return inner, way if inner is dataset else Way(True, way.is_single)


def members(dataset: Any, way: Way) -> list[tuple[Any, Way]]:
    """The data sets that hold the samples of `dataset`, each with how it is read."""
    inner, way = _entered(dataset, way)
    if _is_plain(inner, Subset):
        return members(inner.dataset, way)
    if _is_plain(inner, ConcatDataset) or _is_plain(inner, Mix):
        return [member for part in inner.datasets for member in members(part, Way(way.is_compiled, True))]
    return [(inner, way)]


class FastPath:
    """Follows `Subset`, `ConcatDataset` and `Mix` for each batch, with a plan for each data set behind."""

    def __init__(self, dataset: Any, way: Way) -> None:
        self._dataset, self._way = dataset, way
        self._plans: dict[tuple[int, Way], Plan] = {}
        self._kinds: dict[type, type | None] = {}
        """For each class that was met, `Subset`, `ConcatDataset` or `Mix` if it reads as that does."""
        self._checks = Counter[type]()
        self._is_random = False
        """Whether any of the plans draws random numbers."""

    @classmethod
    def of(cls, dataset: Any, way: Way) -> Self | None:
        """The fast path of a data set, unless Rust knows none of the classes that hold its samples."""
        kinds = {type(member) for member, _ in members(dataset, way)}
        return cls(dataset, way) if any(map(layout_maker, kinds)) else None

    def is_whole(self) -> bool:
        return all(self.plan(*member).layout for member in members(self._dataset, self._way))

    def plan(self, dataset: Any, way: Way) -> Plan:
        """The plan for one of the `members`, as it is now."""
        plan = self._plans.get((id(dataset), way))
        if plan is None or plan.watch.has_changed():
            self._checks[type(dataset)] += plan is None
            should_check = plan is not None or self._checks[type(dataset)] <= _MOST_CHECKS_OF_A_CLASS
            plan = Plan(dataset, way, should_check=should_check)
            self._plans[id(dataset), way] = plan
            self._is_random |= bool(plan.layout and plan.layout.is_random)
        return plan

    def batch(
        self,
        indices: Any,
        seed: Callable[[], None] | None,
        worker: WorkerHandle | None,
        sample_seeds: Callable[[], list[int]] | None = None,
    ) -> NativeBatch | None:
        try:
            rows = _listed(indices)
            located = self._locate(self._dataset, rows, self._way) if rows else None
        except (IndexError, OverflowError, TypeError):
            # Read one by one, a strange index gets its proper error.
            return None
        if located and seed and self._is_random:
            seed()
        if located and worker:
            # The first sample is read for its shape, and is to blame if that hangs.
            worker.begin(UNNAMED)
        if located and sample_seeds and self._is_random:
            return gather(*located, None, sample_seeds(), default_collate, dumps)
        return _gathered(located, is_random=self._is_random)

    def _locate(self, dataset: Any, rows: list[Any], way: Way) -> Located | None:
        inner, way = _entered(dataset, way)
        if type(inner) not in self._kinds:
            self._kinds[type(inner)] = next(
                (base for base in (Subset, ConcatDataset, Mix) if _is_plain(inner, base)), None
            )
        kind = self._kinds[type(inner)]
        if kind is Subset:
            chosen = _chosen(inner.indices, rows)
            return self._locate(inner.dataset, chosen, way) if chosen else None
        if kind is not None:
            return self._locate_in_turn(inner, rows, Way(way.is_compiled, True))
        layout = self.plan(inner, way).layout
        return layout.locate(rows) if layout else None

    def _locate_in_turn(self, dataset: Any, rows: list[Any], way: Way) -> Located | None:
        if not all((type(row) is int or isinstance(row, np.integer)) and row >= 0 for row in rows):
            return None
        if isinstance(dataset, Mix):
            numbers, rows = dataset._native.locate_all(rows)
        else:
            ends = dataset.cumulative_sizes
            numbers = [bisect_right(ends, row) for row in rows]
            rows = [
                row - ends[number - 1] if number else row for row, number in zip(rows, numbers, strict=True)
            ]
        return located_in_parts(
            numbers, rows, lambda number, own: self._locate(dataset.datasets[number], own, way)
        )
