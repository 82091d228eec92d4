"""Guesses the first batches of persistent workers' next epoch, from a copy of the sampler.

Nothing of the user's runs or changes for a guess, and the real sampler starts at its usual moment. The
guessed jobs are adopted only if it then gives the very same ones.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from .._backend import backend
from .._datasets.batching import batching_of
from .._inspect.digest import digest
from .._inspect.inputs import inodes_written_in_memory
from .._inspect.known_samplers import copied_chain, known_chain
from .._inspect.samplers import Samplers
from .elastic import ElasticRun
from .sample_seeds import Draws


@dataclass
class Guess:
    """A guess at one epoch."""

    batches: Iterator[Any]
    round: tuple[int, bytes | None]
    is_trial: bool
    """Whether it only tests the guessing, so that no job is submitted."""
    unsure_files: set[int]
    """The inodes of the files that the trainer could change unseen."""
    elastic: ElasticRun | None
    """What gives each sample its seed, if the sampler does that."""
    latest: Any = None
    """The indices of the batch that was added last."""
    digests: list[int] = field(default_factory=list)
    """Of each batch's indices as they were then. The sampler may have given a list that is changed later."""
    submitted: int = 0

    def extend(self) -> bool:
        """Adds one more batch. Returns whether that should be submitted."""
        # After an interrupt, nothing says whether the last one was.
        if self.submitted < len(self.digests):
            return False
        with suppress(Exception):
            self.latest = next(self.batches)
            self.digests.append(digest(self.latest))
            return not self.is_trial
        return False

    def draws(self, number: int) -> Draws | None:
        return self.elastic.draws(number) if self.elastic else None

    def matches(self, this_round: tuple[int, bytes | None], indices: list[Any], draws: Draws | None) -> bool:
        """Whether an epoch that begins with `indices` and `draws` is the one that was guessed."""
        if not self.digests or this_round != self.round:
            return False
        return list(map(digest, indices)) == self.digests and draws == self.draws(0)


class Guesser:
    """Learns what the program does to the sampler between a guess and its epoch."""

    def __init__(self, samplers: Samplers) -> None:
        self._samplers, self._chain = samplers, known_chain(samplers)
        self._epoch_step, self._draws = 1, 0
        """What `set_epoch` adds, and how often the program draws from the sampler's generator meanwhile."""
        self._origin: tuple[Any, int | None] | None = None
        """The generator and the epoch as the last guess was made."""
        self._misses, self._has_learnt = 0, False
        self._unfinished: int | None = None
        """The round whose guess an interrupt has cut short. Trying again could be cut short for ever."""

    def stop(self) -> None:
        self._chain = None

    def guess(self, this_round: tuple[int, bytes | None]) -> Guess | None:
        """A guess at the epoch after `this_round`, whose own sampler must have ended."""
        if not self._chain or self._unfinished == this_round[0]:
            return None
        self._unfinished = this_round[0]
        epoch, generator = self._samplers.epoch(), getattr(self._chain[-1], "generator", None)
        try:
            self._origin = backend.copied_generator(generator), epoch
            generator = backend.copied_generator(generator, self._draws)
            sampler = copied_chain(
                self._chain, generator, None if epoch is None else epoch + self._epoch_step
            )
            batches, batching = iter(sampler), batching_of(sampler)
        except Exception:
            self.stop()
            return None
        # A wrong guess keeps the workers from the right batches, so after one they are spared until a hit.
        is_trial = self._misses > self._has_learnt
        elastic = ElasticRun(Samplers(sampler), batching) if batching else None
        if elastic:
            # A framework's own batch sampler may share a step among the ranks in another way.
            batches = elastic.batches()
        unsure_files, self._unfinished = inodes_written_in_memory(), None
        return Guess(batches, (this_round[0] + 1, this_round[1]), is_trial, unsure_files, elastic)

    def learn(self) -> None:
        """Compares the sampler with how it stood at the guess. Call it before the new epoch's first draw."""
        origin, self._origin = self._origin, None
        if not (origin and self._chain):
            return
        known = self._epoch_step, self._draws
        if origin[1] is not None:
            self._epoch_step = (self._samplers.epoch() or 0) - origin[1]
        self._draws = backend.draws_between(origin[0], getattr(self._chain[-1], "generator", None))
        self._has_learnt = known != (self._epoch_step, self._draws)

    def score(self, *, is_hit: bool) -> None:
        self._misses = 0 if is_hit else self._misses + 1
