"""What a loader remembers between epochs, and its saved form."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from .._backend import backend
from .._common.failure import Failure
from .._common.warning import warn
from .._datasets.batching import batching_of
from .._inspect import rng
from .._inspect.contents import Contents
from .._inspect.ranks import own_rank, world_size
from .._inspect.samplers import Samplers
from .._inspect.subsets import subsets_digest
from .._native import Charge, charge
from .config import Seeds
from .elastic import is_elastic
from .migration import VERSION, upgraded
from .pace import Pace
from .positions import State
from .sampler import unpickled
from .stats import StatsRecorder


class Progress(Protocol):
    """How far an epoch has got: a `SamplerRun` or `StreamPositions`."""

    def state(self) -> State: ...


@dataclass
class Epoch:
    """An epoch's seeds and progress. It refers to no worker, so it can outlive its iterator."""

    seeds: Seeds
    progress: Progress
    rank: int
    world_size: int
    sampler_epoch: int | None
    dataset_epoch: int | None
    delivered: int = 0
    is_finished: bool = False


@dataclass
class Pending:
    """A loaded state that no batch has been asked of yet."""

    state: State
    random: rng.States
    """The trainer's random state as the state was loaded."""
    epoch: int | None = None
    """The epoch that loading left the sampler in, or else the iterable."""


class LoaderParts(NamedTuple):
    """The parts of a loader that its state is about."""

    samplers: Samplers
    datasets: Samplers
    contents: Contents
    shape: State
    """What a position in an epoch depends on."""


class StateTracker:
    """A loader's progress, skipped samples and statistics, which outlive each iterator."""

    def __init__(self) -> None:
        self.epoch: Epoch | None = None
        self.pending: Pending | None = None
        self.next_epoch = 0
        self.contents: Contents | None = None
        """What was in the data set when it was last searched, if that was in this epoch."""
        self._subsets: tuple[Contents | None, int | None] = None, None
        """`subsets_digest` of some contents. A state may be taken at every batch."""
        self.newest_iterator: Callable[[], Any] = type(None)
        """A weak reference."""
        self.skipped: dict[str, bool] = {}
        """The names of skipped samples, each with whether it kills its worker."""
        self.recorder, self.pace = StatsRecorder(), Pace()
        self.has_warned_of_cache = False
        self.shipment: Any = None
        """The data set as it was last sent to other machines."""

    def skip(self, name: str, message: str, budget: int, *, is_fatal: bool = False) -> bool:
        """Charges a bad sample to the budget. Returns false if that is spent."""
        outcome = charge(name in self.skipped, len(self.skipped), budget)
        if outcome == Charge.NEW:
            self.skipped[name] = is_fatal
            warn(f"{message}; skipping it")
        return outcome != Charge.OVER_BUDGET

    def skip_all(self, failures: Iterable[Failure], budget: int) -> Exception | None:
        """Skips all of `failures`, or returns the error of the first that is over the budget."""
        for failure in failures:
            if not self.skip(failure.place, str(failure), budget):
                return failure.exception(over_budget(budget))
        return None

    def state(self, parts: LoaderParts) -> State:
        if self.pending:
            return dict(self.pending.state)
        epoch, samplers, is_iterable = self.epoch, parts.samplers, parts.shape["iterable"]
        running = None if epoch is None or epoch.is_finished else epoch
        batching = batching_of(samplers.sampler)
        return {
            "version": VERSION,
            "shape": parts.shape,
            "rank": epoch and epoch.rank,
            "world_size": epoch and epoch.world_size,
            "initial_seed": backend.initial_seed(),
            "seeds": epoch and epoch.seeds._asdict(),
            "subsets": self._subsets_of(parts.contents) if running and not is_iterable else None,
            "skipped": dict(self.skipped),
            "finished": not running,
            "delivered": epoch.delivered if epoch else 0,
            "progress": epoch.progress.state() if epoch and (is_iterable or running) else None,
            "sampler_epoch": running.sampler_epoch if running else samplers.epoch(),
            "sampler_seed": batching and batching.sampler.seed,
            "dataset_epoch": running.dataset_epoch if running else parts.datasets.epoch(),
            # In an epoch, replaying the sampler restores the generators. An iterable has no sampler.
            "random": (samplers.capture({}) if is_iterable else None) if running else samplers.capture(),
            "samplers": None if running else unpickled(samplers.snapshot()),
            # An iterable's generators are in its points.
            "generators": {} if is_iterable else rng.capture(parts.contents.generators),
        }

    def _subsets_of(self, contents: Contents) -> int | None:
        if self._subsets[0] is not contents:
            self._subsets = contents, subsets_digest(contents)
        return self._subsets[1]

    def load(self, state: State, parts: LoaderParts) -> None:
        state = _own_part(upgraded(state))
        is_over = is_spent(state)
        for name, value in parts.shape.items():
            if state["shape"].get(name, value) != value and (name == "iterable" or not is_over):
                raise _misfit(name, state["shape"][name], value)
        if is_elastic(state) and (batching := batching_of(parts.samplers.sampler)):
            batching.sampler.seed = state["sampler_seed"]
        elif not is_over:
            check_world_size(state, world_size(parts.samplers))
        for holder, name in ((parts.samplers, "sampler_epoch"), (parts.datasets, "dataset_epoch")):
            # After a finished epoch, the program may have set the next one already.
            (holder.advance_to if is_over else holder.set_epoch)(state[name])
        self.skipped = dict(state["skipped"])
        holder = parts.datasets if parts.shape["iterable"] else parts.samplers
        self.pending = Pending(state, rng.capture(), holder.epoch())


def is_spent(state: State) -> bool:
    """Whether the next iteration is a new epoch. A framework may say so of an epoch that it has cut short."""
    return bool(state["finished"] or state.get("is_spent"))


def _own_part(state: State) -> State:
    """This rank's state, out of one in which a framework has gathered all ranks'."""
    rank, others = own_rank(), state.get("other_ranks", [])
    own = next((other for other in others if other["rank"] == rank), state)
    return {name: value for name, value in (state | own).items() if name != "other_ranks"}


def check_world_size(state: State, size: int | None) -> None:
    if None not in (size, state["world_size"]) and size != state["world_size"]:
        raise _misfit("world_size", state["world_size"], size)


def _misfit(name: str, saved: Any, value: Any) -> ValueError:
    difference = f"the state was saved with {name}={saved}, and this loader has {name}={value}"
    if name == "files":
        difference = "the data set's files have changed since the state was saved"
    if name == "mixes":
        difference = "a Mix has other sources, weights or another seed than when the state was saved"
    return ValueError(
        f"cannot resume in the middle of an epoch: {difference}. Go back to what the state was saved with, "
        "or start a new epoch by not loading it"
    )


def over_budget(budget: int) -> str:
    return f"{budget} other samples were skipped already, which is all that max_skipped allows"
