"""Runs through an iterable data set, in a worker or in the trainer, and finds its place in one again."""

import inspect
import pickle
from collections.abc import Iterator
from itertools import repeat
from time import perf_counter
from typing import Any

from .._common.failure import Failure, name_of
from .._common.skipping import has_ended_a_generator, outlives_errors
from .._inspect import rng
from .._inspect.digest import digest, digest_each, is_checked
from .._inspect.samplers import is_stateful
from .._native import WorkerHandle
from .config import Recipe
from .epoch_memory import Memory, load_own_state
from .fetch import Findings
from .positions import Mark, Position, State

# An iterator that fails this often in a row is not moving on.
_MAX_FAILURES = 1000
_ENDED = (
    "The error has ended the data set's iterator, so the rest of its samples cannot be had. To go on past a "
    "bad sample, catch the error inside the generator."
)


def mismatch(who: str, batches: int) -> RuntimeError:
    return RuntimeError(
        f"{who} was run again to find its place, and by batch {batches - 1} it differed from what had been "
        "delivered (a digest mismatch), so going on would repeat or lose samples. Make it depend only on "
        "seeds: use a seeded shuffle such as WebDataset's detshuffle, or draw from a generator that the data "
        "set keeps. Or give it state_dict and load_state_dict. To go on inexactly, pass "
        'on_mismatch="skip", or on_mismatch="continue" for a live source'
    )


class Stream:
    """`fill` gathers a batch's samples, and may be interrupted and repeated. `seal` gives the mark after
    them, and `advance` moves there.
    """

    def __init__(self, recipe: Recipe, station: WorkerHandle | None, mark: Mark) -> None:
        """Starts at the origin of `mark`. The data set must have that mark's memory already."""
        self._recipe, self._station = recipe, station
        self._where = f" of worker {station.lane}" if station else ""
        self.pending: list[Any] = []
        self.is_cut = False
        """Whether an interrupt came out of the iterator, which may have ended it or cost a sample."""
        self._samples, self._has_ended = mark.origin.samples, False
        self._memory = Memory(recipe, mark.memory)
        self._generators = self._memory.contents.generators
        self._later_generators: rng.States = {}
        self._last_state: tuple[int, int] | None = None
        """The count of samples when the iterable's own state was last taken, and that state's digest."""
        memory = self._memory.at_start()
        self.mark = Mark(mark.origin, False, mark.origin, mark.snapshot, (), memory, mark.next_memory)
        # A state from the end of the last epoch makes some data sets start at their end, once.
        self._may_be_spent = self._memory.has_own_state()
        self._open(pickle.loads(mark.snapshot) if mark.snapshot else {})

    def _open(self, snapshot: State) -> None:
        dataset = self._recipe.dataset
        if "dataset" in snapshot:
            load_own_state(dataset, snapshot["dataset"])
        self._iterator: Any = iter(dataset)
        # As in `_order`, this lets no signal in between getting a sample and keeping it.
        self._items = map(next, repeat(self._iterator))
        is_own = self._iterator is dataset
        # Its `__iter__` may have started it over.
        if is_own and "dataset" in snapshot and digest(dataset.state_dict()) != digest(snapshot["dataset"]):
            dataset.load_state_dict(snapshot["dataset"])
        if "iterator" in snapshot:
            self._iterator.load_state_dict(snapshot["iterator"])
        if "random" in snapshot:
            rng.restore(snapshot["random"])
        self._restore_generators(snapshot.get("generators", {}))
        holders = {"dataset": dataset} | ({} if is_own else {"iterator": self._iterator})
        self._holders = {name: holder for name, holder in holders.items() if is_stateful(holder)}
        # The state of a Hugging Face stream leaves out its buffers, and would start later epochs there too.
        is_inexact = self._memory.contents.has_hugging_face_stream()
        if is_inexact or not self._recipe.options.snapshot_every_n_steps:
            self._holders = {}

    def _restore_generators(self, states: rng.States) -> None:
        """Moves on those of the data set's generators that its own state has left behind."""
        now = rng.capture(self._generators)
        behind = {path: state for path, state in states.items() if now.get(path) != state}
        if inspect.isgenerator(self._iterator):
            # Before its first sample it may draw the epoch's order again, from where the epoch began.
            self._later_generators = behind
        else:
            rng.restore(behind, self._generators)

    def place(self) -> str:
        return f"batch {self.mark.position.batches}{self._where}"

    def fill(self, findings: Findings) -> Any:
        """Returns the argument of `collate_fn`, unless it leaves a failure or `is_empty` in `findings`."""
        recipe, samples = self._recipe, self.pending
        size, started = recipe.batch_size or 1, perf_counter()
        while len(samples) < size and not self._has_ended and not findings.failure:
            if self._station:
                self._station.begin(self._samples)
            self._take(findings)
            if self._last_state is None and samples:
                self._after_first_sample()
            before, started = started, perf_counter()
            if started - before > findings.slowest[0] and not self._has_ended:
                findings.slowest = (started - before, self._samples - 1)
        findings.is_empty = not findings.failure and len(samples) < (size if recipe.drop_last else 1)
        return samples if recipe.is_batched or not samples else samples[0]

    def _after_first_sample(self) -> None:
        rng.restore(self._later_generators, self._generators)
        self._last_state = self._samples, digest(self._own_states())

    def _take(self, findings: Findings) -> None:
        try:
            for sample in self._items:
                self.pending += (sample,)
                self._samples += 1
                return
        except Exception as error:
            self._fail(error, findings)
            return
        except BaseException:
            self.is_cut = True
            raise
        has_just_failed = findings.skipped and findings.skipped[-1].place == self._name(self._samples - 1)
        if has_just_failed and not outlives_errors(self._iterator):
            findings.failure = findings.skipped.pop().final(_ENDED)
        elif self._may_be_spent and not self._samples:
            self._may_be_spent = False
            self._open({})
        else:
            self._has_ended = True

    def _name(self, sample: int) -> str:
        return name_of(sample) + self._where

    def _fail(self, error: Exception, findings: Findings) -> None:
        failure = Failure(self._name(self._samples), error)
        self._samples += 1
        if has_ended_a_generator(error):
            findings.failure = failure.final(_ENDED if self._recipe.skips and not failure.is_final else "")
        elif self._recipe.skips and not failure.is_final and len(findings.skipped) < _MAX_FAILURES:
            findings.skipped.append(failure)
        else:
            findings.failure = failure if outlives_errors(self._iterator) else failure.final()

    def seal(self) -> Mark:
        """The mark after the gathered samples. Call it before `collate_fn`, which may change them."""
        mark = self.mark
        batches, _, chain, digest_sum = mark.position
        chain, digest_sum = digest_each(self.pending, chain or 0, digest_sum)
        position, checks = Position(batches + 1, self._samples, chain, digest_sum), mark.checks
        if is_checked(position.batches - mark.origin.batches):
            checks += ((position.batches, chain),)
        mark = Mark(
            position, self._has_ended, mark.origin, mark.snapshot, checks, mark.memory, mark.next_memory
        )
        # Most data sets count an epoch as they give its first sample, and the epoch may be broken off.
        return self._with_memory(mark) if self._has_ended or not batches else mark

    def advance(self, mark: Mark) -> None:
        self.mark, self.pending = mark, []

    def _with_memory(self, mark: Mark) -> Mark:
        next_memory = self._memory.now(self._own_states() if self._has_ended else {})
        return mark._replace(memory=self._memory.at_start(), next_memory=next_memory)

    def mark_after_cut(self) -> Mark:
        """The mark from which a new stream can take the place of one that an interrupt has cut."""
        if self.mark.position.batches:
            return self.mark
        if self._holders and self._samples:
            raise RuntimeError(
                "an interrupt has ended the data set's iterator in its first batch, so the rest of this "
                "epoch cannot be had; with num_workers above 0, interrupts do not reach it"
            )
        return self._with_memory(self.mark)

    def is_snapshot_due(self, mark: Mark) -> bool:
        interval = self._recipe.options.snapshot_every_n_steps or 1
        return bool(self._holders) and mark.position.batches - mark.origin.batches >= interval

    def with_snapshot(self, mark: Mark) -> Mark:
        """Makes `mark`, which is where the iterable stands now, its own origin."""
        states = self._own_states()
        if not states:
            return mark
        last, self._last_state = self._last_state, (self._samples, digest(states))
        if last and last[0] < self._samples and last[1] == self._last_state[1] and not mark.has_ended:
            # Samples have come and the state is the same, so it does not say where the iterable is.
            self._holders = {}
            return mark._replace(
                origin=Position(), snapshot=None, checks=() if mark.snapshot else mark.checks
            )
        states |= {"generators": rng.capture(self._generators), "random": rng.capture()}
        return mark._replace(origin=mark.position, snapshot=pickle.dumps(states), checks=())

    def _own_states(self) -> State:
        try:
            states = {name: holder.state_dict() for name, holder in self._holders.items()}
            if self._last_state is None:
                pickle.dumps(states)
        except Exception:
            # Some libraries' methods of this name take arguments. Their data sets are replayed instead.
            self._holders, states = {}, {}
        return states

    def replay(self, mark: Mark) -> Iterator[Any]:
        """Goes from the origin of `mark` to its position. Yields what `collate_fn` got on the way."""
        goal, on_mismatch = mark.position, self._recipe.options.on_mismatch
        checks = {**dict(mark.checks), goal.batches: goal.digest}
        while self.mark.position.batches < goal.batches:
            samples = self.fill(findings := Findings())
            if findings.failure and findings.failure.is_final:
                raise findings.failure.exception()
            sealed = self.seal()
            position = sealed.position
            is_short = sealed.has_ended and position.batches < goal.batches
            if is_short or checks.get(position.batches) not in (None, position.digest):
                if on_mismatch == "raise":
                    raise mismatch(f"the iterable{self._where}", position.batches)
                if on_mismatch == "continue" or is_short:
                    # The samples that were just read are the next batch.
                    self.pending = self.pending if on_mismatch == "continue" else []
                    break
            self.advance(sealed)
            if not (findings.failure or findings.is_empty):
                yield samples
        if goal.digest is not None or self.mark.position.batches < goal.batches:
            self._samples = goal.samples + len(self.pending)
            self.mark = mark._replace(memory=self.mark.memory)
