"""`explain`: which of a data set's steps run in Rust, and where its time goes."""

import operator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._backend import backend
from .._common.proxy import unwrapped
from .._common.public import public
from .._datasets.source import is_source, runs_no_user_code
from .._inspect import rng
from .dataset import check_is_dataset
from .hooks import read_compiled
from .observer import Observer

_OWN_CODE = "__getitem__"


@public
class StepReport(NamedTuple):
    """One line of an `Explanation`."""

    name: str
    runs_in: str
    """"Rust" or "Python"."""
    reason: str | None
    """Why it runs in Python."""
    share: float
    """Its share of the time that a sample takes, from 0 to 1."""


@public
@dataclass(frozen=True)
class Explanation:
    """What `explain` returns. Printing it gives a table.

    Attributes:
        steps: The `name`, `runs_in`, `reason` and `share` of each step, in the order in which they first ran.
        batches_in_rust: Whether a loader with the default `collate_fn` has Rust make whole batches.
        reason: Why it does not.

    Example:
        >>> import torch
        >>> ringfeed.explain(torch.utils.data.TensorDataset(torch.zeros(8, 3))).batches_in_rust
        True
    """

    steps: tuple[StepReport, ...]
    batches_in_rust: bool
    reason: str | None

    def __str__(self) -> str:
        head = f"Python reads the samples one by one, because {self.reason}."
        lines = [
            f"{name}: {runs_in}, {share:.0%} of the time" + (f", because {reason}" if reason else "")
            for name, runs_in, reason, share in self.steps
        ]
        return "\n".join(["Rust makes whole batches." if self.batches_in_rust else head, *lines])


def _why_not_whole(dataset: Any) -> str | None:
    if is_source(dataset):
        return None if runs_no_user_code(dataset) else "a step of its transform runs in Python"
    if not backend.TENSOR:
        return "torch is not installed"
    from .fast_path import Plan, members
    from .parts import Way

    for member, way in members(dataset, Way(is_compiled=False)):
        if (plan := Plan(member, way, should_check=True)).layout is None:
            return plan.reason
    return None


def _observe(dataset: Any, samples: int, *, is_whole: bool) -> Observer:
    """Reads evenly spaced samples. A first reading does the imports and the checks, and does not count."""
    last = len(dataset) - 1 if hasattr(unwrapped(dataset), "__len__") else samples - 1
    rows = np.linspace(0, last, min(samples, last + 1), dtype=int).tolist()
    observer, programs, errors = Observer(uses_rust=is_whole), dict[int, Any](), []
    with rng.unobserved():
        for place, row in enumerate(rows[:1] + rows):
            if place == 1:
                observer = Observer(uses_rust=is_whole)
            try:
                read = partial(read_compiled, programs, operator.getitem, dataset, row, observer=observer)
                observer.timed(_OWN_CODE, read)
            except Exception as error:
                errors.append(error)
    if len(errors) > len(rows):
        raise errors[0]
    return observer


@public
def explain(dataset: Any, samples: int = 32) -> Explanation:
    """Says which steps of a data set run in Rust, why the others do not, and where the time goes.

    It reads some samples, and leaves the global random generators as they were.

    Args:
        dataset: A map-style data set, compiled or not.
        samples: How many samples to time.

    Returns:
        An `Explanation`, to be printed.

    Example:
        >>> from torchvision import datasets, transforms
        >>> recipe = transforms.Compose([transforms.Resize(24), lambda image: image, transforms.ToTensor()])
        >>> photos = ringfeed.compile(datasets.FakeData(8, transform=recipe))
        >>> [(step.name, step.runs_in) for step in ringfeed.explain(photos).steps][1:]
        [('Resize', 'Rust'), ('<lambda>', 'Python'), ('ToTensor', 'Rust')]
    """
    check_is_dataset(dataset, "explain")
    if samples < 1:
        raise ValueError(f"samples should be at least 1, but got {samples}")
    if backend.is_iterable(dataset):
        return Explanation((), False, "the data set is iterable")
    why_not_whole = _why_not_whole(dataset)
    tallies = _observe(dataset, samples, is_whole=why_not_whole is None).tallies
    if own := tallies.get((_OWN_CODE, None)):
        own.reasons[why_not_whole and "it is the data set's own code"] += 1
        if why_not_whole is None and len(tallies) > 1:
            del tallies[_OWN_CODE, None]
    total, reports = sum(tally.seconds for tally in tallies.values()), []
    for tally in tallies.values():
        if tally.reasons:
            reason = tally.reasons.most_common(1)[0][0]
            reports.append(
                StepReport(tally.name, "Python" if reason else "Rust", reason, tally.seconds / total)
            )
    return Explanation(tuple(reports), why_not_whole is None, why_not_whole)
