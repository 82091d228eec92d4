"""The three kinds of tokenizer that `Text` takes, behind one interface."""

import hashlib
import inspect
import json
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from importlib import import_module
from itertools import filterfalse
from pathlib import Path
from typing import Any, NamedTuple, Self

from .._common.packages import package_of
from .source import absolute

Answer = list[int] | str
"""A text's ids, or what is wrong with it."""

# Texts on which two implementations, or two settings, of a tokenizer are likely to differ.
_PROBES = [
    "",
    "Hello, World! It's 2024; they'll PAY $1,234,567.89 (i.e. 10%).",
    "  two  spaces\tand a tab \n\n    indented\r\nline \n",
    "naïve cafe\u0301 ÅNGSTRÖM straße \ufb01 ½ \u00a0\u200b x² “quoted” Привет مرحبا नमस्ते",
    "你好世界。こんにちは 한국어 😀👍🏽",
    'def f(x_1):\n\treturn {"a": [x_1**2]}  # https://example.com/?q=1',
]
# The usual spellings of an end token, for a tokenizer that does not say which is its own.
_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")
_LIBRARIES = ("tokenizers", "transformers")
_PARALLELISM = "TOKENIZERS_PARALLELISM"
_lending = threading.RLock()


class Engines(NamedTuple):
    """A tokenizer as `_native.Documents.of_text` takes it."""

    definition: str | None
    splits_special_tokens: bool
    encode: Callable[[list[str]], list[Answer]] | None
    probes: list[str]


def _is_instance(value: Any, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def _answers(encode: Callable[[list[str]], list[list[int]]], texts: list[str]) -> list[Answer]:
    """Encodes `texts` at once or, if that fails, one by one to find which are to blame."""
    try:
        return list(encode(texts))
    except (MemoryError, OSError, ImportError):
        raise
    except Exception as error:
        if len(texts) > 1:
            return [_answers(encode, [text])[0] for text in texts]
        return [f"it cannot be tokenised ({type(error).__name__}: {error})"]


def digest_of(*parts: object) -> bytes:
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update((part if isinstance(part, str) else repr(part)).encode(errors="surrogatepass") + b"\0")
    return hasher.digest()


class Tokenizer:
    """What `Text` needs of a tokenizer, which it uses within `lent`. This class wraps a bare one."""

    def __init__(self, backend: Any) -> None:
        self.backend = backend
        self.splits_special_tokens = bool(getattr(backend, "encode_special_tokens", False))

    @staticmethod
    def of(given: Any) -> "Tokenizer":
        if isinstance(given, str | os.PathLike):
            return _Saved.read(Path(absolute(given)))
        if _is_instance(given, "transformers.tokenization_utils_base", "PreTrainedTokenizerBase"):
            return Transformers(given)
        if _is_instance(given, "tokenizers.implementations", "BaseTokenizer"):
            return Tokenizer(given._tokenizer)
        if _is_instance(given, "tokenizers", "Tokenizer"):
            # From version 1.0 on, the object is a definition that has to be compiled.
            return _Saved(given.to_str()) if hasattr(given, "compile") else Tokenizer(given)
        raise TypeError(
            "tokenizer should be a transformers tokenizer, a tokenizers.Tokenizer or the path of a "
            f"tokenizer.json, not {type(given).__name__}"
        )

    @contextmanager
    def lent(self) -> Iterator[None]:
        """Turns off the truncation, the padding and the thread pool of the user's object for a while.

        ringfeed calls it from threads of its own, which end. The pool would still be there at the next fork.
        """
        with _lending:
            backend, parallelism = self.backend, os.environ.get(_PARALLELISM)
            truncation, padding = getattr(backend, "truncation", None), getattr(backend, "padding", None)
            try:
                os.environ[_PARALLELISM] = "false"
                if truncation:
                    backend.no_truncation()
                if padding:
                    backend.no_padding()
                yield
            finally:
                if truncation:
                    backend.enable_truncation(**truncation)
                if padding:
                    backend.enable_padding(**padding)
                if parallelism is None:
                    del os.environ[_PARALLELISM]
                else:
                    os.environ[_PARALLELISM] = parallelism

    @cached_property
    def definition(self) -> str | None:
        """The contents of its `tokenizer.json`, if it has one."""
        if self.backend is None:
            return None
        _refuse_dropout(self.backend)
        try:
            return str(self.backend.to_str())
        except Exception as error:
            raise ValueError(
                f"the tokenizer cannot be saved, so a change in it could not be noticed ({error}); tokenise "
                "in a data set of your own, and give that to Pack"
            ) from error

    def key(self) -> bytes:
        """What differs between any two tokenizers that could give other ids."""
        return digest_of(self.definition, self.splits_special_tokens)

    def added(self) -> dict[str, int]:
        """The ids of the tokens that are matched before the model runs, such as the special ones."""
        added = {} if self.backend is None else self.backend.get_added_tokens_decoder()
        return {added[id_].content: id_ for id_ in sorted(added)}

    def probes(self) -> list[str]:
        return [*_PROBES, *(f"{token}a {token} b{token}" for token in list(self.added())[:8])]

    def ids(self, texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self.backend.encode_batch_fast(texts)]

    def encode(self, texts: list[str]) -> list[Answer]:
        return _answers(self.ids, texts)

    def engines(self) -> Engines:
        # Unigram chooses between equal splits by its scores' last bits, which JSON does not carry over.
        is_exact = type(getattr(self.backend, "model", None)).__name__ != "Unigram"
        return Engines(
            self.definition if is_exact else None, self.splits_special_tokens, self.encode, self.probes()
        )

    def end_token(self) -> int | None:
        """The id of the token that ends a document, if that is certain."""
        found = [id_ for name, id_ in self.added().items() if name in _END_TOKENS]
        return found[0] if len(found) == 1 else None


def _refuse_dropout(backend: Any) -> None:
    if getattr(backend.model, "dropout", None):
        raise ValueError("the tokenizer's dropout makes its ids random, and Text stores them; turn it off")


class _Saved(Tokenizer):
    """The contents of a `tokenizer.json`. If `tokenizers` is installed, that has the last word on the ids."""

    def __init__(self, definition: str, end_name: str | None = None) -> None:
        super().__init__(None)
        self.definition, self._end_name = definition, end_name
        self._loaded: Callable[[list[str]], Any] | None = None

    @classmethod
    def read(cls, path: Path) -> Self:
        path = path / "tokenizer.json" if path.is_dir() else path
        if not path.exists():
            raise FileNotFoundError(
                f"there is no {path}; for a model's name, pass AutoTokenizer.from_pretrained(name)"
            )
        end = None
        with suppress(FileNotFoundError, KeyError):
            end = json.loads(path.with_name("tokenizer_config.json").read_bytes())["eos_token"]
        end_name = end["content"] if isinstance(end, dict) else end
        return cls(path.read_text("utf-8-sig", errors="replace"), end_name)

    @cached_property
    def _added(self) -> dict[str, int]:
        with suppress(ValueError, LookupError, TypeError):
            return {
                token["content"]: token["id"] for token in json.loads(self.definition or "")["added_tokens"]
            }
        return {}

    def added(self) -> dict[str, int]:
        return self._added

    def ids(self, texts: list[str]) -> list[list[int]]:
        assert self._loaded
        return [encoding.ids for encoding in self._loaded(texts)]

    def _load(self) -> None:
        try:
            backend = import_module("tokenizers").Tokenizer.from_str(self.definition)
            if hasattr(backend, "compile"):
                self._loaded = partial(backend.compile().encode_batch, padding=None, truncation=None)
                return
        except Exception:
            # The package is missing, or older than the file. If the file is at fault, Rust says how.
            return
        _refuse_dropout(backend)
        backend.no_truncation()
        backend.no_padding()
        self._loaded = backend.encode_batch_fast

    def engines(self) -> Engines:
        self._load()
        return super().engines()._replace(encode=self.encode if self._loaded else None)

    def end_token(self) -> int | None:
        return self._added.get(self._end_name) if self._end_name else super().end_token()


class Transformers(Tokenizer):
    def __init__(self, tokenizer: Any) -> None:
        super().__init__(getattr(tokenizer, "backend_tokenizer", None))
        self.tokenizer = tokenizer
        self.splits_special_tokens = bool(getattr(tokenizer, "split_special_tokens", False))

    def ids(self, texts: list[str]) -> list[list[int]]:
        options = {"return_attention_mask": False, "return_token_type_ids": False, "verbose": False}
        return list(self.tokenizer(texts, **options)["input_ids"])

    def _own_classes(self) -> list[type]:
        """Its classes that are no part of a library, and so may do anything to a text."""
        library = (*_LIBRARIES, *sys.stdlib_module_names)
        return [kind for kind in type(self.tokenizer).__mro__ if package_of(kind.__module__) not in library]

    def _is_all_in_backend(self) -> bool:
        encoding = {"__call__", "_call_one", "_encode_plus", "_batch_encode_plus", "_convert_encoding"}
        holders = [self.tokenizer, *self._own_classes()]
        return self.backend is not None and not any(encoding & vars(holder).keys() for holder in holders)

    def engines(self) -> Engines:
        engines = super().engines()
        return engines if self._is_all_in_backend() else engines._replace(definition=None)

    def key(self) -> bytes:
        parts = [super().key(), type(self.tokenizer).__qualname__, self.encode(self.probes())]
        if not self._is_all_in_backend():
            state = vars(self.tokenizer) | {"deprecation_warnings": None}
            code = [dict(vars(kind), __slotnames__=None) for kind in self._own_classes()]
            version = sys.modules["transformers"].__version__
            parts += [version, _described([state, code, self.tokenizer.get_vocab()])]
        return digest_of(*parts)

    def end_token(self) -> int | None:
        end = self.tokenizer.eos_token_id
        return getattr(self.tokenizer, "sep_token_id", None) if end is None else int(end)


def _described(value: Any) -> str:
    """Plain data and code, worded alike in every process. Of any other object there is only its type."""
    if inspect.isfunction(value):
        captured = [cell.cell_contents for cell in value.__closure__ or ()]
        return _described([value.__code__, value.__defaults__, *filterfalse(callable, captured)])
    if inspect.iscode(value):
        return _described([value.co_code, value.co_names, value.co_consts])
    if hasattr(value, "serialized_model_proto"):
        return hashlib.sha256(value.serialized_model_proto()).hexdigest()
    if isinstance(value, dict):
        # A BPE in Python remembers the words that it has split.
        items = [item for item in value.items() if item[0] != "cache" or not isinstance(item[1], dict)]
        return str(sorted(map(_described, items)))
    if isinstance(value, set | frozenset):
        return str(sorted(map(_described, value)))
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_described, value))}]"
    if isinstance(value, str | bytes | int | float | None) or hasattr(value, "pattern"):
        return repr(getattr(value, "pattern", value))
    return type(value).__qualname__
