"""The data set of documents that are packed into rows of one length."""

import operator
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import numpy as np
import numpy.typing as npt

from .. import _native
from .._backend import backend
from .._common.proxy import unwrapped
from .._common.public import public
from .._inspect.contents import Contents
from .formats import TokenFile
from .order import has_native_length
from .source import Source
from .storage import Storage, checked
from .text import Text

_IGNORED = -100
# The masks with which TRL and transformers mark the tokens that count for the loss.
_LOSS_MASKS = ("assistant_masks", "completion_mask")

Ids = npt.NDArray[np.int64]


def _is_plain(data: Any, kind: type) -> bool:
    """Whether `data` is a `kind` whose samples are all the stored tokens."""
    reads_plainly = getattr(type(data), "__getitem__", None) is Source.__getitem__
    return isinstance(data, kind) and reads_plainly and has_native_length(data)


def _own_end_token(data: Any, texts: list[Text]) -> int | None:
    if _is_plain(data, TokenFile):
        raise ValueError(
            "a token file does not say where its documents end; pass the id that ends them as end_token, or "
            "end_token=None to take each file as one document"
        )
    known = {text._end_token for text in texts}
    if len(known) > 1 or any(text._end_token is None and text._form != "dict" for text in texts):
        raise ValueError(
            "the tokenizer does not say which token ends a document; pass its id as end_token, or "
            "end_token=None to add none"
        )
    return next(iter(known), None)


def _integers(values: Any, index: int) -> Ids:
    array = np.asarray(values)
    if array.ndim == 2 and len(array) == 1:
        array = array[0]
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iub"):
        raise TypeError(
            f"sample {index} should be a sequence of token ids, or a dict with one as its input_ids, not "
            f"{values!r:.80}"
        )
    return np.ascontiguousarray(array, np.int64)


def _sequence(sample: Any, index: int) -> tuple[Ids, Ids | None]:
    """A sample's ids without its padding, and its labels if it has any."""
    if not isinstance(sample, Mapping) or "input_ids" not in sample:
        return _integers(sample, index), None
    names = [name for name in ("input_ids", "labels", "attention_mask", *_LOSS_MASKS) if name in sample]
    fields = {name: _integers(sample[name], index) for name in names}
    ids = fields["input_ids"]
    if uneven := [name for name in names if len(fields[name]) != len(ids)]:
        raise ValueError(f"sample {index} has {len(ids)} input_ids and {len(fields[uneven[0]])} {uneven[0]}")
    labels = fields.get("labels", ids)
    for name in fields.keys() & _LOSS_MASKS:
        labels = np.where(fields[name], labels, _IGNORED)
    kept = fields["attention_mask"] != 0 if "attention_mask" in fields else slice(None)
    return ids[kept], labels[kept]


def _sequences(data: Any) -> Iterator[tuple[Ids, Ids | None]]:
    return (_sequence(data[index], index) for index in range(len(data)))


@public
class Pack(Source):
    """Documents packed into rows of one length, with no token lost.

    A row is a dict of `input_ids`, `labels` and `position_ids`. At each document's first token the position
    is 0 and the label is -100. Call a transformers model as `model(**batch, use_cache=False)`, with no
    attention mask, since only then does it keep the documents apart.

    Args:
        data: A `Text`, a `TokenFile`, or any map-style data set whose samples are sequences of ids, or dicts
            with `input_ids` and perhaps `labels`. Such a data set is read once, into the cache.
        length: The tokens in a row.
        how: "concatenate", which cuts a document wherever a row ends, or "best-fit", which cuts only those
            that are longer than a row, and pads a little.
        end_token: The id that ends each document, or None to add none. The default is the tokenizer's for a
            `Text`, and None for conversations and your own sequences. For a `TokenFile` it has to be given.
        storage: Says where the cache is. The default is that of `data`.

    Example:
        >>> rows = ringfeed.Pack([[5, 6, 7], [8], [9]], 4, "best-fit", end_token=0)
        >>> rows[1]["input_ids"], rows[1]["labels"], rows[1]["position_ids"]
        (tensor([8, 0, 9, 0]), tensor([-100,    0, -100,    0]), tensor([0, 1, 0, 1]))
    """

    _format = "pack"

    def __init__(
        self,
        data: Any,
        length: int,
        how: Literal["concatenate", "best-fit"] = "concatenate",
        *,
        end_token: int | Literal["auto"] | None = "auto",
        storage: Storage | None = None,
    ) -> None:
        data = unwrapped(data)
        if how not in ("concatenate", "best-fit"):
            raise ValueError(f'how should be "concatenate" or "best-fit", but got {how!r}')
        if isinstance(data, str | Mapping) or backend.is_iterable(data) or not hasattr(data, "__len__"):
            raise TypeError(
                f"data should be a Text, a TokenFile or a data set of token ids, not {data!r:.80}"
            )
        texts = [data] if isinstance(data, Text) else Contents({"data": data}).instances(Text)
        if isinstance(end_token, str) and end_token == "auto":
            end_token = _own_end_token(data, texts)
        if end_token is not None and not 0 <= (end_token := operator.index(end_token)) < 1 << 31:
            raise ValueError(f"end_token should be a token's id, but got {end_token}")
        storage = checked(storage) or next(
            (own._storage for own in [data, *texts] if isinstance(own, Source)), None
        )
        cache = storage.cache if storage else None
        self._rows = (max(0, operator.index(length)), how == "best-fit", end_token, cache)
        self._data = data
        self._digest: int | None = None
        """What the cache calls its copy of the user's sequences."""
        super().__init__(data._origin[1] if isinstance(data, Text | TokenFile) else "its sequences")

    def _open(self) -> _native.Source:
        data = self._data
        if _is_plain(data, Text):
            stored = data._documents
        elif _is_plain(data, TokenFile):
            _, paths, (split, _, _), (dtype, _, _) = data._origin
            stored = paths, split, dtype, data._storage
        else:
            stored = self._digest and _native.Documents.find_sequences(self._digest, self._rows[3])
            stored = stored or _native.Documents.of_sequences(_sequences(data), self._rows)
            self._digest = stored.digest()
        source, self._tokens = _native.pack(stored, self._rows)
        return source

    @property
    def padding(self) -> float:
        """The share of all rows' places that are padding."""
        return 1 - self._tokens / (len(self._native) * self._rows[0])

    @staticmethod
    def flatten(batch: Mapping[str, Any]) -> dict[str, Any]:
        """Joins the rows of a `batch` into one, and adds the cumulative lengths that FlashAttention wants.

        The result is what transformers' `DataCollatorWithFlattening(return_flash_attn_kwargs=True)` gives. It
        has `cu_seq_lens_q` and `cu_seq_lens_k` as int32, and `max_length_q` and `max_length_k`.

        Example:
            >>> rows = ringfeed.Pack([[5, 6, 7], [8], [9]], 4, end_token=0)
            >>> ringfeed.Pack.flatten(next(iter(ringfeed.DataLoader(rows, 2))))["cu_seq_lens_q"]
            tensor([0, 4, 6, 8], dtype=torch.int32)
        """
        flat = dict(batch) | {
            name: batch[name].reshape(1, -1) for name in ("input_ids", "labels", "position_ids")
        }
        positions = flat["position_ids"][0]
        is_array = isinstance(positions, np.ndarray)
        starts = np.flatnonzero((positions if is_array else positions.cpu().numpy()) == 0)
        bounds = np.append(starts, len(positions)).astype(np.int32)
        longest = int(np.diff(bounds).max())
        cumulative = bounds if is_array else backend.as_tensor(bounds).to(positions.device)
        return flat | {
            "cu_seq_lens_q": cumulative,
            "cu_seq_lens_k": cumulative,
            "max_length_q": longest,
            "max_length_k": longest,
        }

    def __repr__(self) -> str:
        return f"<Pack of {len(self._native)} rows of {self._rows[0]} tokens>"
