"""Which samples the subsets inside a data set have chosen. A split with no seed chooses anew in each run."""

from typing import Any

from .contents import Contents
from .digest import digest
from .libraries import exported

_ROWS_AT_ONCE = 1 << 20


def subsets_digest(contents: Contents) -> int | None:
    """A hash of the indices of each `Subset` and each selection of a Hugging Face table, if there are any."""
    subsets = contents.instances(exported("torch.utils.data", "Subset") or ())
    tables = contents.instances(exported("datasets.arrow_dataset", "Dataset") or ())
    digests = [digest(getattr(subset, "indices", None)) for subset in subsets]
    digests += [_of_column(table._indices.column(0)) for table in tables if table._indices is not None]
    return digest(digests) if digests else None


def _of_column(column: Any) -> int:
    starts = range(0, len(column), _ROWS_AT_ONCE)
    return digest([digest(column.slice(start, _ROWS_AT_ONCE).to_numpy()) for start in starts])
