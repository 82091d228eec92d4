"""The data sets of tar shards, Parquet, safetensors and tokens."""

import operator
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from .._common.public import public
from .source import Paths, Source
from .storage import Storage


@public
class TarShards(Source):
    """Tar shards in the WebDataset convention. A sample is a dict: `image`, `label`, `__key__` and so on.

    Args:
        paths: Files, folders, URLs, or patterns such as "train-{000..127}.tar". A shard may be
            compressed with gzip or zstd.
        transform: What is done to each image, as in `ImageFolder`.
        columns: The members of a sample to read. The default is all.
        split: Chooses among a folder's files, such as "train" or "test".
        list_length: Cuts or pads flat arrays to one length. A dict gives each of its columns its own.
        pad_values: The padding of some columns, which is otherwise zero.
        roles: What the transform does to some columns: "image", "mask", "boxes", "boxes:xywh",
            "boxes:cxcywh", "boxes:yolo" or "plain".
        layout: "CHW", or "HWC" to put the channels last.
        exif_rotate: Whether to turn images upright as their EXIF tag says.
        cache_bytes: How much of the decoded images to keep in shared memory, for later epochs.
        storage: How URLs are reached, and where the cache is.

    Example:
        With a shard whose members are `a.png`, `a.cls`, `b.png` and `b.cls`:

        >>> shards = ringfeed.TarShards("train-000.tar", [ringfeed.transforms.CenterCrop(24)])
        >>> shards[1]["__key__"], shards[1]["image"].shape
        ('b', torch.Size([3, 24, 24]))
    """

    _format = "shards"


@public
class Parquet(Source):
    """Parquet files, such as Hugging Face stores. A sample is a dict of its row's columns.

    Args:
        paths: Files, folders, URLs, or patterns such as "data/train-*.parquet".
        transform: What is done to each image, as in `ImageFolder`.
        columns: The columns to read. The default is all.
        split: Chooses among a folder's files, such as "train" or "test".
        list_length: Cuts or pads flat arrays to one length. A dict gives each of its columns its own.
        pad_values: The padding of some columns, which is otherwise zero.
        roles: What the transform does to some columns: "image", "mask", "boxes", "boxes:xywh",
            "boxes:cxcywh", "boxes:yolo" or "plain".
        layout: "CHW", or "HWC" to put the channels last.
        exif_rotate: Whether to turn images upright as their EXIF tag says. The default is to turn those in
            files that `datasets` wrote.
        cache_bytes: How much of the decoded images to keep in shared memory, for later epochs.
        storage: How URLs are reached, and where the cache is.

    Example:
        With a table whose column `tokens` has the rows `[5, 6]` and `[7]`:

        >>> rows = ringfeed.Parquet("reviews.parquet", list_length=3, pad_values={"tokens": -1})
        >>> rows[1]
        {'tokens': tensor([ 7, -1, -1])}
    """

    _format = "parquet"


@public
class Safetensors(Source):
    """Safetensors files. A sample is a dict with one row of each tensor.

    Args:
        paths: Files, folders, URLs or patterns.
        columns: The tensors to read. The default is all.
        split: Chooses among a folder's files, such as "train" or "test".
        storage: How URLs are reached, and where the cache is.

    Example:
        With a file whose tensor `x` is `[[1.0, 2.0], [3.0, 4.0]]`:

        >>> ringfeed.Safetensors("features.safetensors")[1]
        {'x': tensor([3., 4.])}
    """

    _format = "safetensors"

    def __init__(
        self,
        paths: Paths,
        *,
        columns: Sequence[str] | None = None,
        split: str | None = None,
        storage: Storage | None = None,
    ) -> None:
        super().__init__(paths, split=split, columns=columns, storage=storage)


@public
class TokenFile(Source):
    """Flat files of tokens. A sample is a window of them, as int64.

    Args:
        paths: Files, folders, URLs or patterns.
        length: The tokens in a window.
        stride: The tokens from one window's start to the next one's. The default is `length`.
        dtype: The type of the stored tokens, for a file that does not state it.
        split: Chooses among a folder's files, such as "train" or "test".
        storage: How URLs are reached, and where the cache is.

    Example:
        >>> import numpy as np
        >>> np.arange(10, dtype=np.uint16).tofile("tokens.bin")
        >>> windows = ringfeed.TokenFile("tokens.bin", 4, stride=3, dtype=np.uint16)
        >>> len(windows), windows[1]
        (3, tensor([3, 4, 5, 6]))
    """

    _format, _form = "tokens", "value"

    def __init__(
        self,
        paths: Paths,
        length: int,
        *,
        stride: int | None = None,
        dtype: npt.DTypeLike | None = None,
        split: str | None = None,
        storage: Storage | None = None,
    ) -> None:
        sizes = [max(0, operator.index(size)) for size in (length, length if stride is None else stride)]
        name = None if dtype is None else np.dtype(dtype).str.lstrip("<|")
        self._token_windows = name, sizes[0], sizes[1]
        super().__init__(paths, split=split, storage=storage)
