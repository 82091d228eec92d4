"""Whether `compile` would help a data set."""

from typing import Any

from .._inspect.contents import Contents
from .fast_path import members
from .lowering import STEP_NAMES, name_of
from .parts import Way

# Data sets of one `ConcatDataset` are nearly always alike.
_MOST_SEARCHED = 4


def has_uncompiled_steps(dataset: Any) -> bool:
    """Whether a part of `dataset` that is not compiled holds or names a step that Rust could do."""
    plain = [member for member, way in members(dataset, Way(is_compiled=False)) if not way.is_compiled][
        :_MOST_SEARCHED
    ]
    contents = Contents({"datasets": plain}, is_probe=True)
    return any(name_of(kind) in STEP_NAMES for kind in contents.types())
