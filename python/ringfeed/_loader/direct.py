"""Batches that Rust makes whole, with no call of the data set's `__getitem__`."""

from collections.abc import Callable
from typing import Any, Protocol

from .._backend import backend
from .._datasets.source import is_source, native_batch_of, runs_no_user_code
from .._native import NativeBatch, WorkerHandle


class DirectReader(Protocol):
    def is_whole(self) -> bool:
        """Whether Rust reads every sample, so that none of the user's code runs."""

    def batch(
        self,
        indices: Any,
        seed: Callable[[], None] | None,
        worker: WorkerHandle | None,
        sample_seeds: Callable[[], list[int]] | None = None,
    ) -> NativeBatch | None:
        """The default batch of these samples, if Rust can make it.

        `seed` is called before any draw. With `sample_seeds`, each sample draws as if the backend's generator
        had its own seed, and that generator is left alone.
        """


class _SourceReader:
    """Reads one of ringfeed's own data sets."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def is_whole(self) -> bool:
        return runs_no_user_code(self._dataset)

    def batch(
        self,
        indices: Any,
        seed: Callable[[], None] | None,
        worker: WorkerHandle | None,
        sample_seeds: Callable[[], list[int]] | None = None,
    ) -> NativeBatch | None:
        if seed:
            seed()
        return native_batch_of(self._dataset, indices, sample_seeds)


def direct_reader(dataset: Any, is_compiled: bool) -> DirectReader | None:
    """The reader for `dataset`, if Rust may be able to make some of its batches."""
    if is_source(dataset):
        return _SourceReader(dataset)
    if not backend.TENSOR:
        return None
    from .._compile.fast_path import FastPath
    from .._compile.parts import Way

    return FastPath.of(dataset, Way(is_compiled))
