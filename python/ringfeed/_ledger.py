"""What a loader remembers between epochs, and its saved form."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol

from . import _random
from ._failure import Failure
from ._life import warn
from ._order import Samplers
from ._recipe import Seeds
from ._stats import Meter

VERSION = 1
State = dict[str, Any]


class Progress(Protocol):
    def state(self) -> State: ...
    def delivered(self) -> int: ...


@dataclass
class Epoch:
    """It refers to no worker, so the loader can keep it after its iterator is gone."""

    seeds: Seeds
    progress: Progress
    rank: int
    is_finished: bool = False


@dataclass
class Pending:
    """A loaded state that no batch has been asked of yet."""

    state: State
    is_spent: bool
    """Whether the next iteration is a new epoch."""
    random: _random.States
    """The trainer's random state as the state was loaded."""


class Ledger:
    def __init__(self) -> None:
        self.epoch: Epoch | None = None
        self.pending: Pending | None = None
        self.next_epoch = 0
        self.first_seed: int | None = None
        self.first_root: int | None = None
        """What `worker_init_fn` seeded for the first batch."""
        self.skipped: dict[str, bool] = {}
        """The names of skipped samples, each with whether it kills its worker."""
        self.meter = Meter()

    def skip(self, name: str, story: str, budget: int, *, is_fatal: bool = False) -> bool:
        """Charges a bad sample to the budget. Returns false if that is spent."""
        if name not in self.skipped:
            if len(self.skipped) >= budget:
                return False
            self.skipped[name] = is_fatal
            warn(f"{story}; skipping it")
        return True

    def excuse(self, failures: Iterable[Failure], budget: int) -> Exception | None:
        """Skips all of `failures`, or returns the error of the first that is over the budget."""
        for failure in failures:
            if not self.skip(failure.place, str(failure), budget):
                return failure.exception(over_budget(budget))
        return None

    def state(self, samplers: Samplers, shape: State) -> State:
        if self.pending:
            return dict(self.pending.state)
        epoch = self.epoch
        is_finished = epoch is None or epoch.is_finished
        return {
            "version": VERSION,
            "shape": shape,
            "rank": epoch and epoch.rank,
            "seeds": epoch and epoch.seeds._asdict(),
            "first_seed": self.first_seed,
            "first_root": self.first_root,
            "skipped": dict(self.skipped),
            "finished": is_finished,
            "delivered": epoch.progress.delivered() if epoch else 0,
            "progress": epoch.progress.state() if epoch and (shape["iterable"] or not is_finished) else None,
            "sampler_epoch": samplers.epoch()
            if is_finished
            else getattr(epoch and epoch.progress, "epoch", None),
            "random": samplers.capture() if is_finished else None,
        }

    def load(self, state: State, samplers: Samplers, shape: State, last_batch: float | None) -> None:
        """A state that has delivered `last_batch` batches counts as a finished epoch's."""
        version = state.get("version") if isinstance(state, dict) else None
        if not isinstance(version, int) or "first_seed" not in state:
            raise ValueError("this is not what ringfeed.DataLoader.state_dict() returns")
        if version > VERSION:
            raise ValueError(f"the loader's state has version {version}, which needs a newer ringfeed")
        for name, value in shape.items():
            if state["shape"][name] != value and (name == "iterable" or not state["finished"]):
                raise ValueError(
                    f"cannot resume in the middle of an epoch: the state was saved with "
                    f"{name}={state['shape'][name]}, and this loader has {name}={value}"
                )
        # After a finished epoch, the program may have set the next one already.
        if not state["finished"] or (samplers.epoch() or 0) < (state["sampler_epoch"] or 0):
            samplers.set_epoch(state["sampler_epoch"])
        self.first_seed, self.first_root = state["first_seed"], state["first_root"]
        self.skipped = dict(state["skipped"])
        self.pending = Pending(
            dict(state), state["finished"] or state["delivered"] == last_batch, _random.capture()
        )


def over_budget(budget: int) -> str:
    return f"{budget} other samples were skipped already, which is all that max_skipped allows"
