"""`PadCollator`, against torch's `pad_sequence` and transformers' collators."""

import pickle
import random

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from helpers.loaders import assert_same
from ringfeed import DataLoader, PadCollator

PAD = 1
FORMS = [list, tuple, np.uint16, np.int64, torch.tensor, lambda ids: np.repeat(np.int32(ids), 2)[::2]]


def documents(count=24, seed=0):
    chance = random.Random(seed)
    return [[chance.randrange(2, 60_000) for _ in range(chance.randrange(1, 30))] for _ in range(count)]


def tokenizer(side):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "_": PAD}, "?"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="_", padding_side=side)


def assert_loads(samples, collator, expected_of):
    """The collator gives the same batches in the trainer and through a worker's slots."""
    expected = [expected_of(start, start + 6) for start in range(0, len(samples), 6)]
    for workers in (0, 1):
        batches = list(DataLoader(samples, 6, num_workers=workers, collate_fn=collator))
        assert_same([sorted(batch.items()) for batch in batches], [sorted(one.items()) for one in expected])


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("multiple", [1, 8])
def test_bare_ids_get_what_transformers_gives_a_language_model(side, multiple):
    ids = documents()
    theirs = transformers.DataCollatorForLanguageModeling(tokenizer(side), False, pad_to_multiple_of=multiple)
    ours = PadCollator(PAD, labels=True, side=side, pad_to_multiple_of=multiple)
    samples = [FORMS[number % len(FORMS)](one) for number, one in enumerate(ids)]
    assert_loads(samples, ours, lambda start, stop: theirs([{"input_ids": one} for one in ids[start:stop]]))


@pytest.mark.parametrize("side", ["right", "left"])
def test_dicts_get_what_transformers_gives_a_translation_model(side):
    samples = [
        {"input_ids": ids, "attention_mask": [0] + [1] * (len(ids) - 1), "labels": labels}
        for ids, labels in zip(documents(), documents(seed=1), strict=True)
    ]
    theirs = transformers.DataCollatorForSeq2Seq(tokenizer(side), pad_to_multiple_of=4)
    ours = pickle.loads(pickle.dumps(PadCollator(PAD, side=side, pad_to_multiple_of=4)))
    assert_loads(
        list(map(transformers.BatchEncoding, samples)), ours, lambda start, stop: theirs(samples[start:stop])
    )


def test_other_columns_are_padded_as_by_pad_sequence_or_collated_as_usual():
    samples = [
        {
            "frames": torch.rand(len(ids), 3, dtype=torch.float16),
            "weights": [0.5] * (len(ids) - 1),
            "is_word": np.ones(len(ids), bool),
            "image": torch.randint(255, (3, 2, 2), dtype=torch.uint8),
            "label": len(ids),
            "name": str(ids),
        }
        for ids in [*documents(11), [5]]
    ]

    def expected(start, stop):
        columns = {name: [sample[name] for sample in samples[start:stop]] for name in samples[0]}
        padded = {
            name: pad_sequence(list(map(torch.as_tensor, columns[name])), True, value)
            for name, value in {"frames": -1.5, "weights": 0, "is_word": 0}.items()
        }
        return padded | {
            name: torch.utils.data.default_collate(columns[name]) for name in columns.keys() - padded
        }

    assert_loads(samples, PadCollator(pad_values={"frames": -1.5}), expected)


def test_only_the_tokens_are_rounded_up_and_a_token_that_equals_the_padding_keeps_its_label():
    samples = [{"input_ids": ids, "image": np.ones((3, 2, 2))} for ids in ([PAD, 7], [], [8])]
    batch = PadCollator(PAD, labels=True, pad_to_multiple_of=4)(samples)
    assert batch["image"].shape == (3, 3, 2, 2)
    assert batch["labels"].tolist() == [[PAD, 7, -100, -100], [-100] * 4, [8, -100, -100, -100]]
    assert batch["attention_mask"].sum(1).tolist() == [2, 0, 1]
    assert PadCollator()([[], []])["input_ids"].shape == (2, 0)


def test_padding_that_a_sample_brings_gets_no_labels():
    samples = [
        {"input_ids": [1, 2, 9], "attention_mask": [1, 1, 0]},
        {"input_ids": [9], "attention_mask": [1]},
    ]
    assert PadCollator(9, labels=True)(samples)["labels"].tolist() == [[1, 2, -100], [9, -100, -100]]


@pytest.mark.parametrize(
    ("samples", "kind", "message"),
    [
        ([], ValueError, "no samples"),
        (["some text"], TypeError, "sample 0 of the batch has a str"),
        ([[1], None], TypeError, "sample 1 of the batch has a NoneType"),
        ([[1], [2**70]], TypeError, "sample 1 of the batch has a list"),
        ([[1], [0.5]], ValueError, "sample 1 of the batch has float32"),
        ([np.ones((2, 3)), np.ones((2, 4))], ValueError, "only the first axis may differ"),
        ([torch.ones(1, 3, dtype=torch.int64)] * 2, ValueError, "take its row 0"),
        ([{"input_ids": [1]}, {"ids": [1]}], ValueError, r"sample 1 has \['ids'\]"),
        ([{"ids": [1]}], ValueError, "no `input_ids` to make labels of"),
        ([{"labels": np.ones((1, 2), np.uint8)}], ValueError, "cannot pad `labels` with -100"),
    ],
)
def test_samples_that_cannot_be_padded_are_refused_with_the_reason(samples, kind, message):
    with pytest.raises(kind, match=message):
        PadCollator(labels=True)(samples)


def test_bad_arguments_are_refused_with_the_remedy():
    with pytest.raises(TypeError, match="pass its eos_token_id"):
        PadCollator(None)
    for options in ({"side": "top"}, {"pad_to_multiple_of": 0}):
        with pytest.raises(ValueError, match=next(iter(options))):
            PadCollator(**options)
