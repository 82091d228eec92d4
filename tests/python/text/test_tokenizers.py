"""`Text` gives exactly the ids of the user's tokenizer."""

import os
import pickle
import sys
from pathlib import Path

import pytest
from tokenizers import Regex, normalizers, pre_tokenizers
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

import ringfeed
from helpers.texts import END, documents, ids_of, letters, pieces, pretrained, samples, trained, write_lines

pytestmark = pytest.mark.filterwarnings("error:ringfeed")
TEXTS = [*documents(40), "", f"one{END} two"]


@pytest.fixture(autouse=True)
def web():
    write_lines("web.jsonl", TEXTS)


def engines():
    return {Path(name).suffix for name in pieces()}


@pytest.mark.parametrize("kind", ["bpe", "unigram", "wordpiece"])
def test_each_kind_of_tokenizer_gives_its_ids_and_keeps_its_truncation_and_padding(kind):
    expected, bare, wrapped = ids_of(TEXTS, trained(kind)), trained(kind), pretrained(kind, pad_token=END)
    bare.enable_truncation(5, direction="left")
    bare.enable_padding(length=300)
    bare.save("tokenizer.json")
    wrapped("a b", truncation=True, max_length=5, padding="max_length")
    before = bare.to_str(), wrapped.backend_tokenizer.to_str(), dict(os.environ)
    for tokenizer in (bare, wrapped, "tokenizer.json"):
        assert samples(ringfeed.Text("web.jsonl", tokenizer)) == expected
    assert (bare.to_str(), wrapped.backend_tokenizer.to_str(), dict(os.environ)) == before
    assert engines() == ({".rust", ".own"} if kind == "unigram" else {".rust"})


def test_a_character_that_the_crate_treats_differently_is_left_to_the_users_tokenizer(monkeypatch):
    # These are younger than the tables of Unicode in `tokenizers` 0.23, and lie beyond the first documents.
    texts = [*TEXTS, "x" * 63 + "\u32ff", "é", "a\u0301\u07fd", "\u32ff"]
    tokenizer = trained()
    tokenizer.normalizer = normalizers.NFKC()
    tokenizer.save("tokenizer.json")
    assert samples(ringfeed.Text(write_lines("web.jsonl", texts), tokenizer)) == ids_of(texts, tokenizer)
    assert engines() == {".rust"}
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    alone = samples(ringfeed.Text("web.jsonl", "tokenizer.json", storage=ringfeed.Storage("other")))
    assert alone[:-4] == ids_of(TEXTS, tokenizer) and alone[-1] != tokenizer.encode(texts[-1]).ids


def test_special_tokens_are_split_if_the_tokenizer_says_so():
    splitting = pretrained(split_special_tokens=True)
    assert 0 in ringfeed.Text("web.jsonl", pretrained())[-1]
    assert samples(ringfeed.Text("web.jsonl", splitting)) == splitting(TEXTS)["input_ids"]
    assert 0 not in ringfeed.Text("web.jsonl", splitting)[-1] and engines() == {".rust"}


def test_ids_beyond_16_bits_may_first_appear_late():
    write_lines("late.jsonl", ["a b"] * 30_000 + ["h a", "c"])
    text = ringfeed.Text("late.jsonl", letters(first=65_530))
    assert samples(text) == [[65_530, 65_531]] * 30_000 + [[65_537, 65_530], [65_532]]


def test_a_tokenizer_that_the_crate_cannot_load_is_used_as_it_is(monkeypatch):
    tokenizer = trained()
    tokenizer.normalizer = normalizers.Replace(Regex(r"(?<=e)[a-d]+"), "X")
    with pytest.warns(RuntimeWarning, match="used as it is.*cannot load it"):
        assert samples(ringfeed.Text("web.jsonl", tokenizer)) == ids_of(TEXTS, tokenizer) != ids_of(TEXTS)
    tokenizer.save("tokenizer.json")
    with pytest.warns(RuntimeWarning, match="used as it is"):
        assert samples(ringfeed.Text("web.jsonl", "tokenizer.json")) == ids_of(TEXTS, tokenizer)
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(ValueError, match="the tokenizer cannot be loaded"):
        ringfeed.Text("web.jsonl", "tokenizer.json", storage=ringfeed.Storage("other"))


def test_a_tokenizer_whose_ids_differ_on_a_document_is_used_as_it_is(monkeypatch):
    call = PreTrainedTokenizerFast.__call__

    def replacing(self, texts, **options):
        return call(self, [text.replace("loader", "feeder") for text in texts], **options)

    monkeypatch.setattr(PreTrainedTokenizerFast, "__call__", replacing)
    with pytest.warns(RuntimeWarning, match="used as it is.*gives other ids"):
        text = ringfeed.Text("web.jsonl", pretrained())
    assert samples(text) == ids_of(text.replace("loader", "feeder") for text in TEXTS) != ids_of(TEXTS)


def test_a_subclass_that_changes_a_rare_text_is_followed_and_its_change_is_noticed():
    def replacing(new):
        class Replacing(PreTrainedTokenizerFast):
            def __call__(self, texts, **options):
                return super().__call__([text.replace(" two", new) for text in texts], **options)

        return pretrained(base=Replacing)

    for new in (" three", " four"):
        assert (
            ringfeed.Text("web.jsonl", replacing(new))[-1].tolist() == trained().encode(f"one{END}{new}").ids
        )


def test_a_tokenizer_that_is_written_in_python_is_used_and_cached():
    assert samples(ringfeed.Text("web.jsonl", ByT5Tokenizer())) == ByT5Tokenizer()(TEXTS)["input_ids"]
    before = pieces()
    ringfeed.Text("web.jsonl", pickle.loads(pickle.dumps(ByT5Tokenizer())))
    assert pieces() == before


def test_a_lack_of_memory_in_the_tokenizer_is_no_bad_line():
    class Failing(PreTrainedTokenizerFast):
        def __call__(self, texts, **options):
            if TEXTS[-1] in texts:
                raise MemoryError
            return super().__call__(texts, **options)

    with pytest.raises(MemoryError):
        ringfeed.Text("web.jsonl", pretrained(base=Failing), on_error="skip")
    assert not pieces()


def test_what_cannot_be_cached_or_is_no_tokenizer_is_refused():
    class Splitter:
        def pre_tokenize(self, text):
            pass

    random, custom = trained(), trained()
    random.model.dropout = 0.1
    custom.pre_tokenizer = pre_tokenizers.PreTokenizer.custom(Splitter())
    Path("broken.json").write_text('{"model": 3}')
    for tokenizer, kind, problem in [
        (random, ValueError, "dropout"),
        (custom, ValueError, "cannot be saved"),
        ("broken.json", ValueError, "cannot be loaded"),
        ("gpt2", FileNotFoundError, "AutoTokenizer"),
        (str.split, TypeError, "tokenizer should be"),
    ]:
        with pytest.raises(kind, match=problem):
            ringfeed.Text("web.jsonl", tokenizer)
