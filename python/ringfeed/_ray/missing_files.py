"""Tells a sample whose file is missing everywhere, which may be skipped, from one that only a node lacks."""

import pickle
from contextlib import suppress
from typing import Any

from .._common.failure import name_of
from .._loader.config import LoaderConfig
from .._loader.note import NOTE, indices_of
from .._native import BatchReader
from .._pool.executor import Pool

_PATIENCE_SECONDS = 60


def missing_on_node(config: LoaderConfig, job: bytes, outcome: Any) -> Exception | None:
    """The error that takes the place of a batch in which a node has skipped what this machine can read."""
    if not (config.skips and type(outcome) is BatchReader):
        return None
    note = outcome.note
    if note[0] or len(note) == NOTE.size:
        return None
    _, skipped, _, _ = pickle.loads(note[NOTE.size :])
    lacking = {failure.place: failure for failure in skipped if failure.lacks_file}
    for own in indices_of(job, is_batched=config.is_batched):
        if (failure := lacking.get(name_of(own))) and _is_readable_here(config.dataset, own):
            remark = "This machine can read the sample, so it is not skipped. Every node needs the files."
            return failure.exception(remark)  # type: ignore[no-any-return]
    return None


def _is_readable_here(dataset: Any, index: Any) -> bool:
    """A forked process tries, so that neither the data set nor a generator changes in this one."""

    def read() -> None:
        dataset[index]

    with suppress(Exception), Pool(1, "fork", read, deadline=_PATIENCE_SECONDS) as pool:
        return pool.submit(bool, 1).result()
    return False
