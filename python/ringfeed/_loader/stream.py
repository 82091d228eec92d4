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
from .config import LoaderConfig
from .epoch_memory import EpochMemory, load_own_state
from .fetch import BatchReport
from .positions import Position, ResumePoint, State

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
    """One pass through an iterable data set.

    `fill` gathers a batch's samples, and may be interrupted and repeated. `next_point` gives the point after
    them, and `advance` moves there.
    """

    def __init__(self, config: LoaderConfig, handle: WorkerHandle | None, point: ResumePoint) -> None:
        """Starts at the origin of `point`. The data set must have that point's memory already."""
        self._config, self._handle = config, handle
        self._where = f" of worker {handle.number}" if handle else ""
        self.pending: list[Any] = []
        self.is_cut = False
        """Whether an interrupt came out of the iterator, which may have ended it or cost a sample."""
        self._samples, self._has_ended = point.origin.samples, False
        self._last_skipped = -1
        """The count of samples just after the last one that was skipped."""
        self._memory = EpochMemory(config, point.memory)
        self._generators = self._memory.contents.generators
        self._later_generators: rng.States = {}
        self._last_state: tuple[int, int] | None = None
        """The count of samples when the iterable's own state was last taken, and that state's digest."""
        memory = self._memory.at_start()
        self.point = ResumePoint(
            point.origin, False, point.origin, point.snapshot, (), memory, point.next_memory
        )
        # A state from the end of the last epoch makes some data sets start at their end, once.
        self._may_be_spent = self._memory.has_own_state()
        self._open(pickle.loads(point.snapshot) if point.snapshot else {})

    def _open(self, snapshot: State) -> None:
        dataset = self._config.dataset
        if "dataset" in snapshot:
            load_own_state(dataset, snapshot["dataset"])
        self._iterator: Any = iter(dataset)
        # As in `sampler._Cursor`, this lets no signal in between getting a sample and keeping it.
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
        if is_inexact or not self._config.options.snapshot_every_n_steps:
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
        return f"batch {self.point.position.batches}{self._where}"

    def fill(self, report: BatchReport) -> Any:
        """Returns the argument of `collate_fn`, unless it leaves a failure or `is_empty` in `report`."""
        config, samples = self._config, self.pending
        size, started = config.batch_size or 1, perf_counter()
        while len(samples) < size and not self._has_ended and not report.failure:
            if self._handle:
                self._handle.begin(self._samples)
            self._take(report)
            if self._last_state is None and samples:
                self._after_first_sample()
            before, started = started, perf_counter()
            if started - before > report.slowest[0] and not self._has_ended:
                report.slowest = (started - before, self._samples - 1)
        report.is_empty = not report.failure and len(samples) < (size if config.drop_last else 1)
        return samples if config.is_batched or not samples else samples[0]

    def _after_first_sample(self) -> None:
        rng.restore(self._later_generators, self._generators)
        self._last_state = self._samples, digest(self._own_states())

    def _take(self, report: BatchReport) -> None:
        try:
            for sample in self._items:
                self.pending += (sample,)
                self._samples += 1
                return
        except Exception as error:
            self._fail(error, report)
            return
        except BaseException:
            self.is_cut = True
            raise
        has_just_failed = report.skipped and self._last_skipped == self._samples
        if has_just_failed and not outlives_errors(self._iterator):
            report.failure = report.skipped.pop().final(_ENDED)
        elif self._may_be_spent and not self._samples:
            self._may_be_spent = False
            self._open({})
        else:
            self._has_ended = True

    def _fail(self, error: Exception, report: BatchReport) -> None:
        failure = Failure(name_of(self._samples) + self._where, error)
        self._samples += 1
        if has_ended_a_generator(error):
            report.failure = failure.final(_ENDED if self._config.skips and not failure.is_final else "")
        elif self._config.skips and not failure.is_final and len(report.skipped) < _MAX_FAILURES:
            self._last_skipped = self._samples
            report.skipped.append(failure)
        else:
            report.failure = failure if outlives_errors(self._iterator) else failure.final()

    def next_point(self) -> ResumePoint:
        """The point after the gathered samples. Call it before `collate_fn`, which may change them."""
        point = self.point
        batches, _, chain, digest_sum = point.position
        chain, digest_sum = digest_each(self.pending, chain or 0, digest_sum)
        position, checks = Position(batches + 1, self._samples, chain, digest_sum), point.checks
        if is_checked(position.batches - point.origin.batches):
            checks += ((position.batches, chain),)
        point = ResumePoint(
            position, self._has_ended, point.origin, point.snapshot, checks, point.memory, point.next_memory
        )
        # Most data sets count an epoch as they give its first sample, and the epoch may be broken off.
        return self._with_memory(point) if self._has_ended or not batches else point

    def advance(self, point: ResumePoint) -> None:
        self.point, self.pending = point, []

    def _with_memory(self, point: ResumePoint) -> ResumePoint:
        next_memory = self._memory.now(self._own_states() if self._has_ended else {})
        return point._replace(memory=self._memory.at_start(), next_memory=next_memory)

    def point_after_cut(self) -> ResumePoint:
        """The point from which a new stream can take the place of one that an interrupt has cut."""
        if self.point.position.batches:
            return self.point
        if self._holders and self._samples:
            raise RuntimeError(
                "an interrupt has ended the data set's iterator in its first batch, so the rest of this "
                "epoch cannot be had; with num_workers above 0, interrupts do not reach it"
            )
        return self._with_memory(self.point)

    def is_snapshot_due(self, point: ResumePoint) -> bool:
        interval = self._config.options.snapshot_every_n_steps or 1
        return bool(self._holders) and point.position.batches - point.origin.batches >= interval

    def with_snapshot(self, point: ResumePoint) -> ResumePoint:
        """Makes `point`, which is where the iterable stands now, its own origin."""
        states = self._own_states()
        if not states:
            return point
        last, self._last_state = self._last_state, (self._samples, digest(states))
        if last and last[0] < self._samples and last[1] == self._last_state[1] and not point.has_ended:
            # Samples have come and the state is the same, so it does not say where the iterable is.
            self._holders = {}
            return point._replace(
                origin=Position(), snapshot=None, checks=() if point.snapshot else point.checks
            )
        states |= {"generators": rng.capture(self._generators), "random": rng.capture()}
        return point._replace(origin=point.position, snapshot=pickle.dumps(states), checks=())

    def _own_states(self) -> State:
        try:
            states = {name: holder.state_dict() for name, holder in self._holders.items()}
            if self._last_state is None:
                pickle.dumps(states)
        except Exception:
            # Some libraries' methods of this name take arguments. Their data sets are replayed instead.
            self._holders, states = {}, {}
        return states

    def replay(self, point: ResumePoint) -> Iterator[Any]:
        """Goes from the origin of `point` to its position. Yields what `collate_fn` got on the way."""
        goal, on_mismatch = point.position, self._config.options.on_mismatch
        checks = {**dict(point.checks), goal.batches: goal.digest}
        while self.point.position.batches < goal.batches:
            samples = self.fill(report := BatchReport())
            if report.failure and report.failure.is_final:
                raise report.failure.exception()
            following = self.next_point()
            position = following.position
            is_short = following.has_ended and position.batches < goal.batches
            if is_short or checks.get(position.batches) not in (None, position.digest):
                if on_mismatch == "raise":
                    raise mismatch(f"the iterable{self._where}", position.batches)
                if on_mismatch == "continue" or is_short:
                    # The samples that were just read are the next batch.
                    self.pending = self.pending if on_mismatch == "continue" else []
                    break
            self.advance(following)
            if not (report.failure or report.is_empty):
                yield samples
        if goal.digest is not None or self.point.position.batches < goal.batches:
            self._samples = goal.samples + len(self.pending)
            self.point = point._replace(memory=self.point.memory)
