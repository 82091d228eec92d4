"""Small tokenizers and texts. Nothing is downloaded."""

import gzip
import json
import os
import random
from functools import cache
from pathlib import Path
from unittest import mock

import pyarrow as pa
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

END = "<|endoftext|>"
WORDS = [
    *("the", "loader", "keeps", "a", "run", "fed", "It's", "2048", "naïve", "Привет", "你好", "😀"),
    *("end.\n\n", "\tif", '"quoted"', "back\\slash", " ", "cafe\u0301", "\u2028"),
]
CHAT_ML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def documents(count, longest=40, seed=0):
    draw = random.Random(seed)
    return [" ".join(draw.choices(WORDS, k=draw.randint(1, longest))) for _ in range(count)]


def conversations(count):
    """Each has a system message, and one to three questions with their answers."""
    texts = iter(documents(7 * count, longest=6))
    roles = ["system", *["user", "assistant"] * 3]
    return [[{"role": role, "content": next(texts)} for role in roles[: 3 + n % 3 * 2]] for n in range(count)]


def write_lines(path, values, column="text"):
    """Writes JSON Lines, compressed as the path says."""
    content = "".join(json.dumps({"id": n, column: value}) + "\n" for n, value in enumerate(values)).encode()
    write(path, content)
    return path


def write(path, content):
    if str(path).endswith(".gz"):
        content = gzip.compress(content, 1)
    elif str(path).endswith(".zst"):
        content = pa.compress(content, "zstd", asbytes=True)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content)


@cache
def _trained(kind):
    special = {"special_tokens": [END, "<unk>", "<s>", "<|im_start|>", "<|im_end|>"], "show_progress": False}
    if kind == "bpe":
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(vocab_size=320, initial_alphabet=alphabet, **special)
    elif kind == "unigram":
        tokenizer = Tokenizer(models.Unigram())
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.NFKC(), pre_tokenizers.Metaspace()
        tokenizer.post_processor = processors.TemplateProcessing(f"$A {END}", special_tokens=[(END, 0)])
        trainer = trainers.UnigramTrainer(vocab_size=80, unk_token="<unk>", **special)
    else:
        tokenizer = Tokenizer(models.WordPiece(unk_token="<unk>"))
        tokenizer.normalizer = normalizers.BertNormalizer()
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 2)])
        trainer = trainers.WordPieceTrainer(vocab_size=90, **special)
    # The pool of threads that training starts would make every later fork of this process warn.
    with mock.patch.dict(os.environ, TOKENIZERS_PARALLELISM="false"):
        tokenizer.train_from_iterator(documents(50), trainer)
    return tokenizer.to_str()


def trained(kind="bpe"):
    """A tokenizer whose end token is 0. The unigram one adds that itself."""
    return Tokenizer.from_str(_trained(kind))


def pretrained(kind="bpe", base=None, **options):
    from transformers import PreTrainedTokenizerFast

    options = {"eos_token": END, "chat_template": CHAT_ML} | options
    return (base or PreTrainedTokenizerFast)(tokenizer_object=trained(kind), **options)


def letters(first=1):
    """A tokenizer for words of one letter. It fails on any other."""
    vocabulary = {END: 0} | {letter: first + n for n, letter in enumerate("abcdefgh")}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens([END])
    return tokenizer


def ids_of(texts, tokenizer=None):
    tokenizer = tokenizer or trained()
    return [tokenizer.encode(text).ids for text in texts]


def samples(text):
    return [text[index].tolist() for index in range(len(text))]


def pieces():
    """The pieces in the cache, each with what tells it from one that was written again."""
    found = [*Path(".cache").rglob("*.rust"), *Path(".cache").rglob("*.own")]
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in found}
