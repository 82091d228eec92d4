"""What a job for a map-style batch asks besides the batch, and what the worker says about it."""

import pickle
import struct
from typing import Any

PLAIN, WATCHED, GUESSED = range(3)
"""The kinds of job. A watched one also asks whether the batch has changed the worker. A guessed one is
watched, and also asks what the batch was made from."""

NOTE = struct.Struct("<xdqddqQ")
"""The start of a note: a zero byte, with which no pickle starts; the slowest sample's seconds and position;
the batch's seconds, and the processor's among them; the worker's number; and the mark.

A pickle may follow. It has the `BatchReport` of a batch that had trouble, or the files of a guessed one.
"""

REFUSED = pickle.dumps(None)
"""What follows the note of a guessed batch that may depend on something which cannot be checked."""

UNWATCHED, DEPENDS = 0, 1
"""Any other mark is made by `mark_of`."""

SLOW = 0.001
"""A batch that takes fewer seconds is not worth watching, moving or guessing."""


def indices_of(job: bytes, *, is_batched: bool) -> list[Any]:
    """The samples that a pickled job asks for."""
    _, _, index, *_ = pickle.loads(job)
    return list(index) if is_batched else [index]


def mark_of(fingerprint: int, *, is_proven: bool) -> int:
    """Says what a worker's data set holds, and whether it held the same before the batch."""
    return fingerprint >> 2 << 2 | 2 | is_proven
