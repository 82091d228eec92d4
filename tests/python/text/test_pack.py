"""`Pack` against transformers' collator, a real model, and packers in plain Python."""

import itertools
import pickle
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, default_collate
from transformers import (
    DataCollatorWithFlattening,
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
    Trainer,
    TrainingArguments,
)

import ringfeed
from helpers.loaders import assert_same, through_a_file
from helpers.texts import documents, ids_of, letters, pretrained, trained, write_lines

HOWS = ["concatenate", "best-fit"]
TEXTS = [*documents(60), "", "", "a"]


def web():
    return ringfeed.Text(write_lines("web.jsonl", TEXTS), pretrained())


def parts_of(row):
    """The ids of each document in a row, the padding being one."""
    starts = np.flatnonzero(row["position_ids"].numpy() == 0)
    return [part.tolist() for part in np.split(row["input_ids"].numpy(), starts[1:])]


def concatenated(sequences, length):
    rows, room = [], 0
    for rest in sequences:
        while rest:
            if not room:
                rows.append([])
                room = length
            rows[-1].append(rest[:room])
            rest, room = rest[room:], room - len(rest[:room])
    return rows


def best_fit(sequences, length):
    rows = []
    parts = [ids[start : start + length] for ids in sequences for start in range(0, len(ids), length)]
    for part in sorted(parts, key=len, reverse=True):
        fitting = [row for row in rows if sum(map(len, row)) + len(part) <= length]
        if fitting:
            max(fitting, key=lambda row: sum(map(len, row))).append(part)
        else:
            rows.append([part])
    return rows


def assert_packs(pack, sequences, length, how, pad=0):
    """Every row is what transformers' collator makes of its documents, and those are the expected ones."""
    found = []
    for row in pack:
        parts = parts_of(row)
        # A document has a label at its second token. One of a single token is told from padding by the count.
        is_padded = set(parts[-1]) == {pad} and len(parts) > 1 and row["labels"][-1] == -100
        labels = [*parts[:-1], [-100] * len(parts[-1]) if is_padded else parts[-1]]
        features = [{"input_ids": ids, "labels": own} for ids, own in zip(parts, labels, strict=True)]
        assert_same(default_collate([row]), DataCollatorWithFlattening()(features))
        found.append([part for part in parts if set(part) != {pad}])
    expected = (concatenated if how == "concatenate" else best_fit)(sequences, length)
    real = [[part for part in row if set(part) != {pad}] for row in expected]
    if how == "concatenate":
        assert found == real
    assert Counter(map(tuple, itertools.chain(*found))) == Counter(map(tuple, itertools.chain(*real)))
    assert len(found) == len(expected)
    assert pack.padding == pytest.approx(1 - sum(map(len, sequences)) / (len(found) * length))


@pytest.mark.parametrize("how", HOWS)
@pytest.mark.parametrize("length", [7, 64, 5000])
def test_text_token_files_and_sequences_give_the_expected_rows(how, length):
    sequences = [[*ids, 0] for ids in ids_of(TEXTS)]
    np.concatenate(sequences[:20]).astype(np.uint16).tofile("0.bin")
    np.save("1.npy", np.concatenate(sequences[20:]).astype(np.int32))
    files = ringfeed.TokenFile(["0.bin", "1.npy"], 100, dtype="uint16")
    for data, options in [
        (web(), {}),
        (files, {"end_token": 0}),
        (ids_of(TEXTS), {"end_token": 0}),
        (list(map(np.array, sequences)), {"end_token": 0}),
        ([{"input_ids": torch.tensor(ids)} for ids in sequences], {}),
    ]:
        assert_packs(ringfeed.Pack(data, length, how, **options), sequences, length, how)


@pytest.mark.parametrize("how", HOWS)
def test_a_row_may_span_pieces_and_hold_one_token(how):
    for number, texts in enumerate([["a b", "c"], [""], ["d e f"]]):
        write_lines(f"web/{number}.jsonl", [text + " " * 140_000 for text in texts])
    text, joined = ringfeed.Text("web", letters()), [1, 2, 0, 3, 0, 0, 4, 5, 6, 0]
    assert ringfeed.Pack(text, 10, how)[0]["input_ids"].tolist() == joined
    assert [row["input_ids"].item() for row in ringfeed.Pack(text, 1, how)] == joined
    assert parts_of(ringfeed.Pack(text, 6, how, end_token=None)[0]) == [[1, 2], [3], [4, 5, 6]]


def test_best_fit_pads_under_one_percent_and_loses_nothing_across_its_windows():
    lengths = np.random.default_rng(0).lognormal(2, 1, 300_000).astype(int) + 2
    tokens = np.repeat(np.arange(1, len(lengths) + 1, dtype=np.int32), lengths)
    tokens[np.cumsum(lengths) - 1] = 0
    np.save("tokens.npy", tokens)
    pack = ringfeed.Pack(ringfeed.TokenFile("tokens.npy", 9), 64, "best-fit", end_token=0)
    (rows,) = ringfeed.DataLoader(pack, len(pack))
    ids, positions = rows["input_ids"].numpy(), rows["position_ids"].numpy()
    assert np.array_equal(np.bincount(ids.ravel())[1:], lengths - 1)
    assert np.array_equal(np.bincount(ids[positions == 0])[1:], -(-(lengths - 1) // 64))
    assert ids.size < 1.01 * len(tokens)


def test_a_token_file_that_is_written_again_is_packed_again():
    for tokens in ([1, 0, 2, 3, 0, 4], [1, 2, 0, 3, 0, 4]):
        np.save("tokens.npy", tokens)
        pack = ringfeed.Pack(ringfeed.TokenFile("tokens.npy", 2), 6, "best-fit", end_token=0)
        assert parts_of(pack[0])[0] == tokens[: tokens.index(0) + 1]


@pytest.mark.parametrize("how", HOWS)
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_packed_document_gets_the_logits_and_the_loss_that_it_gets_alone(kind, how):
    torch.manual_seed(0)
    sizes = {"vocab_size": 320, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"initializer_range": 0.3, "bos_token_id": 0, "eos_token_id": 0}
    if kind == "llama":
        model = LlamaForCausalLM(LlamaConfig(intermediate_size=16, **sizes)).eval()
    else:
        model = GPT2LMHeadModel(GPT2Config(**sizes)).eval()
    pack = ringfeed.Pack(ringfeed.Text(write_lines("web.jsonl", documents(12, 12)), pretrained()), 64, how)
    (batch,) = ringfeed.DataLoader(pack, len(pack))
    with torch.no_grad():
        packed, losses = model(**batch, use_cache=False), []
        for row, logits in zip(pack, packed.logits, strict=True):
            parts = parts_of(row)
            for ids, own in zip(parts, logits.split(list(map(len, parts))), strict=True):
                alone = model(torch.tensor([ids])).logits[0]
                torch.testing.assert_close(own, alone, atol=1e-4, rtol=1e-4)
                if any(ids):
                    losses += torch.nn.functional.cross_entropy(
                        alone[:-1], torch.tensor(ids)[1:], reduction="none"
                    )
        torch.testing.assert_close(packed.loss, torch.stack(losses).mean())
        # Attention across documents would show.
        joined = model(**batch, attention_mask=torch.ones_like(batch["labels"]))
        assert not torch.allclose(joined.logits, packed.logits, atol=0.01)


def test_the_trainers_own_collator_keeps_the_documents_apart():
    tokenizer = pretrained()
    tokenizer.pad_token = tokenizer.eos_token
    pack = ringfeed.Pack(ringfeed.Text(write_lines("web.jsonl", documents(12, 12)), tokenizer), 64)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=320, initializer_range=0.3, **sizes)).eval()
    options = {
        "per_device_eval_batch_size": len(pack),
        "use_cpu": True,
        "report_to": [],
        "disable_tqdm": True,
    }
    trainer = Trainer(model, TrainingArguments("out", **options), processing_class=tokenizer)
    (batch,) = ringfeed.DataLoader(pack, len(pack))
    apart = model(**batch, use_cache=False).loss.item()
    joined = model(**batch, attention_mask=torch.ones_like(batch["labels"])).loss.item()
    assert trainer.evaluate(pack)["eval_loss"] == pytest.approx(apart, abs=1e-5) != joined


def test_a_flattened_batch_is_what_the_collator_gives_flash_attention():
    pack = ringfeed.Pack(web(), 50)
    features = [{"input_ids": ids} for index in range(4) for ids in parts_of(pack[index])]
    expected = DataCollatorWithFlattening(return_flash_attn_kwargs=True)(features)
    assert_same(ringfeed.Pack.flatten(next(iter(ringfeed.DataLoader(pack, 4)))), expected)


def test_labels_and_masks_of_a_users_samples_are_kept():
    data = [
        {"input_ids": [5, 6, 7], "labels": [-100, -100, 7]},
        {"input_ids": [0, 8, 9], "attention_mask": [0, 1, 1]},
        {"input_ids": [3, 4, 1], "completion_mask": [0, 0, 1]},
    ]
    row = ringfeed.Pack(data, 11, end_token=1)[0]
    assert row["input_ids"].tolist() == [5, 6, 7, 1, 8, 9, 1, 3, 4, 1, 1]
    assert row["labels"].tolist() == [-100, -100, 7, 1, -100, 9, 1, -100, -100, 1, -100]


def test_documents_that_a_subclass_holds_back_are_not_packed():
    class Training(ringfeed.Text):
        def __len__(self):
            return 1

    text = Training(write_lines("letters.jsonl", ["a b", "c d"]), letters())
    assert [row["input_ids"].tolist() for row in ringfeed.Pack(text, 3)] == [[1, 2, 0]]


def test_the_end_token_is_the_tokenizers_and_comes_once():
    path = write_lines("web.jsonl", TEXTS[:3])
    pretrained(eos_token="<|im_end|>").save_pretrained("saved")
    for tokenizer, end in [(trained(), 0), (pretrained(eos_token="<s>"), 2), ("saved/tokenizer.json", 4)]:
        text = ringfeed.Text(path, tokenizer)
        for data in (text, ConcatDataset([Subset(text, [0]), Subset(text, [1, 2])])):
            assert parts_of(ringfeed.Pack(data, 999)[0])[:3] == [[*ids, end] for ids in ids_of(TEXTS[:3])]
    ending = ringfeed.Text(path, trained("unigram"))
    assert parts_of(ringfeed.Pack(ending, 999)[0])[:3] == ids_of(TEXTS[:3], trained("unigram"))


def test_what_cannot_be_packed_is_refused():
    np.save("tokens.npy", [1, 2])
    no_end = ringfeed.Text(write_lines("web.jsonl", ["a"]), pretrained(eos_token=None))
    for data, arguments, problem in [
        (ringfeed.TokenFile("tokens.npy", 2), [4], "pass the id that ends them"),
        (no_end, [4], "pass its id as end_token"),
        ([[1]], [0], "length must be 1"),
        ([[1]], [4, "first-fit"], "how should be"),
        ([[]], [4], "no tokens"),
        ([[1], [-1]], [4], "sequence 1 holds -1"),
        ([[1], [0.5]], [4], "sample 1 should be a sequence"),
        (["some text"], [4], "sample 0 should be a sequence"),
        ([{"input_ids": [1, 2], "labels": [2, 3]}], [4], "has the label 2 for the id 1"),
        ([{"input_ids": [1, 2], "labels": [1]}], [4], "2 input_ids and 1 labels"),
        ("web.jsonl", [4], "data should be a Text"),
    ]:
        with pytest.raises((TypeError, ValueError), match=problem):
            ringfeed.Pack(data, *arguments)
    assert not list(Path(".cache").rglob("*.draft"))


@pytest.mark.parametrize("how", HOWS)
def test_rust_makes_whole_batches_and_a_state_resumes_on_the_same_tokens_only(how, monkeypatch):
    def loader(data, workers):
        pack = ringfeed.Pack(data, 32, how)
        return ringfeed.DataLoader(pack, 4, sampler=pack.sampler(seed=1), num_workers=workers)

    first = loader(web(), 2)
    expected = [default_collate([first.dataset[row] for row in rows]) for rows in first.batch_sampler]
    monkeypatch.setattr(ringfeed.Pack, "_sample", None)
    assert_same(list(itertools.islice(first, 3)), expected[:3])
    state = through_a_file(first.state_dict())
    shutil.rmtree(".cache")
    moved = loader(ringfeed.Text(write_lines("moved.jsonl.gz", TEXTS), pretrained()), 0)
    moved.load_state_dict(state)
    assert_same(list(moved), expected[3:])
    swapped = ringfeed.Text(write_lines("web.jsonl", [TEXTS[1], TEXTS[0], *TEXTS[2:]]), pretrained())
    with pytest.raises(ValueError, match="files"):
        loader(swapped, 0).load_state_dict(state)


def test_a_pickled_pack_gives_the_same_rows_with_or_without_the_cache():
    np.save("tokens.npy", [1, 0, 2, 3, 0, 4])
    text = ringfeed.Text(write_lines("web.jsonl", TEXTS), trained())
    kinds = [text, ringfeed.TokenFile("tokens.npy", 2), ids_of(TEXTS)]
    packs = ConcatDataset([ringfeed.Pack(data, 64, how, end_token=0) for data in kinds for how in HOWS])
    expected = list(ringfeed.DataLoader(packs, 16))
    assert_same(
        list(ringfeed.DataLoader(packs, 16, num_workers=1, multiprocessing_context="spawn")), expected
    )
    shutil.rmtree(".cache")
    assert_same(list(ringfeed.DataLoader(pickle.loads(pickle.dumps(packs)), 16)), expected)


def test_a_billion_rows_need_no_table():
    with open("tokens.bin", "wb") as file:
        file.seek(2 * 8 * (10**9 - 1))
        file.write(np.uint16([1, 2, 0, 3, 4, 5]).tobytes())
    pack = ringfeed.Pack(ringfeed.TokenFile("tokens.bin", 8, dtype="uint16"), 8, end_token=0)
    assert len(pack) == 10**9 and parts_of(pack[-1]) == [[1, 2, 0], [3, 4, 5], [0, 0]]


def test_the_digest_and_the_rows_that_saved_states_rely_on_stay_the_same():
    pack = ringfeed.Pack([[n] * (n * 5 % 7 + 1) for n in range(1, 10)], 8, "best-fit")
    assert [[part[0] for part in parts_of(row)] for row in pack] == [[1, 0], [2, 9], [3, 8], [4, 7], [5, 6]]
    assert pack._native.content_digest() == 1037467550944274554
