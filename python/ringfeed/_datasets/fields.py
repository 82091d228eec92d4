"""The columns of a data set that Rust reads, and how those that are no tensors are batched."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from .._backend import backend
from .._common.public import public


class Field(NamedTuple):
    """A column, as `_native.Source.fields` describes it."""

    name: str
    role: str
    """What a transform does to the column: one of the values of `roles`."""
    classes: list[str]
    objection: str | None
    """Why the column must not stand beside an image that is cropped, flipped or scaled."""
    is_file: bool
    """Whether the column is stored as image files."""
    is_nested: bool
    is_optional: bool
    is_padded: bool
    has_mask_files: bool
    """Whether the column's image files, also those within lists and structs, are masks."""


@public
class Row(dict[str, Any]):
    """A sample with nested or optional columns. In a batch, each of those is a list of its values."""

    listed: frozenset[str] = frozenset()


def _collate(rows: Sequence[Row], **_: Any) -> dict[str, Any]:
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    listed = rows[0].listed
    return {
        name: values if name in listed else backend.default_collate(values)
        for name, values in columns.items()
    }


backend.add_collate(Row, _collate)
