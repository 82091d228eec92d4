"""Seeds a worker's random generators for each batch of a map-style data set.

A generator's seed for a batch comes from its *root*, the round of persistent workers, the batch's number
and its indices. The root comes from the seed that the loader draws. If `worker_init_fn` seeds the
generator, the root is what it seeded in worker 0, so all workers agree.
"""

import mmap
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from typing import Any

import numpy as np

from .._backend import backend
from .._inspect import rng
from .._inspect.contents import Contents
from .._inspect.digest import digest
from .._native import WorkerHandle
from .config import LoaderConfig, Seeds
from .sample_seeds import Draws, SampleSeeds, Seeder

# The generators that the data set keeps have one root between them.
_KEPT = "kept"
_NAMES = [*rng.GLOBAL, _KEPT]


def kept_seed(contents: Contents) -> int:
    """Stands for the seeds that the program gave to the data set's own generators."""
    return digest(rng.capture(contents.generators))


def _is_shuffle(value: Any, before: Any) -> bool:
    """Whether `value` is the list `before`, or the numbers from 0 up, in another order."""
    if type(value) is list and type(before) is list and before:
        return Counter(value) == Counter(before)
    with suppress(Exception):
        if type(value) in (list, np.ndarray, backend.TENSOR) and type(np.asarray(value[0]).item()) is int:
            order, rising = np.asarray(value), np.arange(len(value))
            return len(order) > 2 and np.array_equal(np.sort(order), rising) and (order != rising).any()
    return False


class Roots:
    """What `worker_init_fn` has seeded in worker 0. All workers on a machine share it."""

    BYTES = 8 * (len(_NAMES) + 1)

    def __init__(self, path: str | None = None) -> None:
        """It lies in the file at `path`. With none, it has to be made before the fork."""
        with open(path, "r+b") if path else nullcontext() as file:
            # For each name, 0 or 1 + its root. The last word is 1 once the others are final.
            self._words = memoryview(mmap.mmap(file.fileno() if file else -1, self.BYTES)).cast("Q")

    def publish(self, roots: dict[str, int]) -> None:
        if self._words[-1]:
            return
        for name, root in roots.items():
            self._words[_NAMES.index(name)] = 1 + root
        self._words[-1] = 1

    def wait(self, handle: WorkerHandle) -> dict[str, int]:
        while (roots := self.published()) is None:
            handle.begin(None)
            time.sleep(0.0005)
        return roots

    def published(self) -> dict[str, int] | None:
        if not self._words[-1]:
            return None
        return {name: word - 1 for name, word in zip(_NAMES, self._words, strict=False) if word}


class BatchSeeder:
    """Finds a worker's generators and their roots, and seeds them before each batch."""

    def __init__(self, config: LoaderConfig, seeds: Seeds) -> None:
        self._config, self._seeds = config, seeds
        self._seeders: list[Seeder] = []
        self._sample_seeders: list[Seeder] = []
        """The same generators, with roots that are the same on every rank."""
        self._paths: set[str] = set()
        self.generators: list[Any] = []
        """The data set's own generators that are seeded."""
        self._started: Contents
        """What was in the data set before its first batch."""

    def start(self, handle: WorkerHandle, shared: Roots, contents: Contents) -> None:
        """Runs `worker_init_fn`, and settles the roots. `contents` are the data set's before that."""
        roots, initialised = {}, set()
        if self._config.worker_init_fn:
            before = rng.capture(rng.GLOBAL | contents.generators)
            self._config.worker_init_fn(handle.number % self._config.workers)
            contents = self._config.contents()
            after = rng.capture(rng.GLOBAL | contents.generators)
            initialised = {name for name, state in after.items() if state != before.get(name)}
            if handle.number == 0:
                seeded = {name: digest(after[name]) for name in initialised}
                kept = {path: seeded.pop(path) for path in initialised & contents.generators.keys()}
                shared.publish(seeded | ({_KEPT: digest(kept)} if kept else {}))
            roots = shared.wait(handle)
        self.begin(contents, roots, initialised)

    def begin(self, contents: Contents, roots: dict[str, int], initialised: set[str]) -> None:
        """Takes in the generators. `roots` are those of the ones that `worker_init_fn` has `initialised`."""
        self._started = contents
        for name, generator in rng.GLOBAL.items():
            self._seeders.append((rng.seeder(generator), digest((name, roots.get(name, self._seeds.base)))))
            self._sample_seeders.append((rng.seeder(generator), rng.mix(name)))
        self._add(contents, dict.fromkeys(initialised, roots[_KEPT]) if _KEPT in roots else {})

    def look_again(self) -> bool:
        """Takes in the generators that the data set has made in its first batch.

        Returns whether that batch should be made again, now that they can be seeded.
        """
        count, before, now = len(self._seeders), self._started, self._config.contents()
        changes = now.changes_since(before)
        for path, value in (now.replaced_since(before) | changes).items() if before.generators else ():
            if _is_shuffle(value, before.plain.get(path)):
                raise RuntimeError(
                    f"the data set has drawn an order, {path}, as it was first read. Its generators are "
                    "seeded for each batch, so each worker would draw another, and samples would be repeated "
                    "and lost. Draw the order in __init__ or in worker_init_fn"
                )
        self._add(now, {})
        # A data set that goes through a reader of its own would lose the samples of the first reading.
        has_moved = now.instances(Iterator) or any(type(before.plain.get(path)) is int for path in changes)
        return len(self._seeders) > count and not has_moved

    def _add(self, contents: Contents, roots: dict[str, int]) -> None:
        # Generators in the same state stay so, since they may have to treat an image and its mask alike.
        first_paths: dict[int, str] = {}
        for path, state in sorted(rng.capture(contents.generators).items()):
            first = first_paths.setdefault(digest(state), path)
            if path not in self._paths:
                root = digest((first, roots.get(first, (self._seeds.base, self._seeds.kept))))
                self._seeders.append((rng.seeder(contents.generators[path]), root))
                self._sample_seeders.append((self._seeders[-1][0], rng.mix(first)))
                self._paths.add(path)
                self.generators.append(contents.generators[path])

    def seed(self, round_number: int, number: int, index: Any) -> None:
        batch = digest((round_number, number, index))
        for seed, root in self._seeders:
            seed(root ^ batch)

    def for_samples(self, draws: Draws) -> SampleSeeds:
        """What takes the place of `seed` where each sample has a seed of its own."""
        return SampleSeeds(draws, self._sample_seeders, self.generators)

    def seed_backend(self, round_number: int, number: int, index: Any) -> None:
        """Seeds only what a batch that Rust makes draws from: torch's generator, or without torch NumPy's."""
        seed, root = self._seeders[len(rng.GLOBAL) - 1]
        seed(root ^ digest((round_number, number, index)))
