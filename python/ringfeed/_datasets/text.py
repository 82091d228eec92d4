"""The data set of text files, which are tokenised once."""

import os
from functools import cached_property, partial
from typing import Any, Literal, Self

import numpy as np
import numpy.typing as npt

from .. import _native
from .._common.public import public
from .._common.warning import warn
from .chat import Chat
from .progress_bar import ProgressBar
from .source import Paths, Source, absolute
from .storage import Storage
from .tokenizer import Tokenizer, Transformers


@public
class Text(Source):
    """JSON Lines (plain, gzip or zstd), Parquet or text files. A sample is one document's token ids.

    The files are tokenised once, on all cores, into a cache that all ranks and later runs share.

    Args:
        paths: Files, folders, URLs, or patterns such as "web/*.jsonl.zst".
        tokenizer: A transformers tokenizer, a `tokenizers.Tokenizer`, or the path of a `tokenizer.json`. Any
            truncation or padding that is set on it is not applied.
        column: The key or the column of the documents. The default is "text", or "messages" with `chat`.
        chat: Whether the documents are conversations, for a transformers tokenizer's chat template. A sample
            is then a dict of `input_ids` and `labels`, which are -100 except for the assistant's tokens.
        whole_files: Whether each text file is one document. By default each of its lines is one.
        split: Chooses among a folder's files, such as "train" or "test".
        on_error: "raise", or "skip" to leave out bad lines with a warning.
        storage: How URLs are reached, and where the cache is.

    Example:
        With a file whose lines are `{"text": "a b"}` and `{"text": "c"}`, and a tokenizer of letters:

        >>> text = ringfeed.Text("letters.jsonl", tokenizer="letters/tokenizer.json")
        >>> len(text), text[0]
        (2, tensor([1, 2]))
    """

    _format = "text"

    def __init__(
        self,
        paths: Paths,
        tokenizer: Any,
        *,
        column: str | None = None,
        chat: bool = False,
        whole_files: bool = False,
        split: str | None = None,
        on_error: Literal["raise", "skip"] = "raise",
        storage: Storage | None = None,
    ) -> None:
        if on_error not in ("raise", "skip"):
            raise ValueError(f'on_error should be "raise" or "skip", but got {on_error!r}')
        if chat and whole_files:
            raise ValueError("whole_files is for text files, and conversations are in JSON Lines or Parquet")
        kind = "conversation" if chat else "file" if whole_files else "line"
        self._options = (column, kind, split, on_error == "skip", storage)
        self._tokenizer = absolute(tokenizer) if isinstance(tokenizer, str | os.PathLike) else tokenizer
        self._form = "dict" if chat else "value"
        self._key: bytes | None = None
        """The tokenizer's key when the files were tokenised. The user may change the tokenizer afterwards."""
        super().__init__(paths, storage=storage)

    def _wrapped_tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer.of(self._tokenizer)
        if self._form != "dict":
            return tokenizer
        if not isinstance(tokenizer, Transformers):
            raise TypeError("conversations need a transformers tokenizer, which has the chat template")
        return Chat(self._tokenizer, self._options[0] or "messages")

    def _open(self) -> _native.Source:
        of_text = partial(_native.Documents.of_text, self._origin[1], self._options)
        with ProgressBar() as bar:
            documents = of_text(self._key, None, (bar, warn)) if self._key else None
            if documents is None:
                with (tokenizer := self._wrapped_tokenizer()).lent():
                    self._key, self._end_token = tokenizer.key(), tokenizer.end_token()
                    documents = of_text(self._key, tokenizer.engines, (bar, warn))
        assert documents
        self._documents = documents
        return documents.source()

    @cached_property
    def lengths(self) -> npt.NDArray[np.int64]:
        """The number of tokens in each document."""
        return self._documents.lengths()

    @property
    def skipped(self) -> int:
        """The number of bad lines that were left out."""
        return self._documents.skipped()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        memo |= {id(shared): shared for shared in (self._documents, self._tokenizer)}
        return super().__deepcopy__(memo)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        return {name: value for name, value in state.items() if name not in ("_documents", "lengths")}
