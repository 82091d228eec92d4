"""From files of text to packed, mixed batches that resume at any world size."""

from itertools import islice

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import ringfeed
from helpers.loaders import through_a_file
from helpers.texts import documents, pretrained, write_lines


def test_a_million_mixed_rows_train_a_model_and_resume_on_other_ranks(monkeypatch):
    write_lines("web/0.jsonl.zst", documents(600))
    write_lines("code/0.jsonl", documents(200, seed=1), "content")
    tokenizer = pretrained()
    web = ringfeed.Pack(ringfeed.Text("web/*.jsonl.zst", tokenizer=tokenizer), 2048)
    code = ringfeed.Pack(ringfeed.Text("code", tokenizer=tokenizer, column="content"), 2048, "best-fit")
    mix = ringfeed.Mix([web, code], weights=[0.7, 0.3], length=1_000_000)
    # Rust has to make every batch.
    monkeypatch.setattr("ringfeed._loader.fetch.Fetcher.fetch", None)

    def loader(size, ranks, rank):
        sampler = ringfeed.DistributedSampler(mix, ranks, rank, seed=0)
        return ringfeed.DataLoader(mix, size, sampler=sampler, num_workers=2)

    whole, stopped, resumed = iter(loader(8, 1, 0)), loader(4, 2, 1), loader(1, 8, 5)
    assert torch.equal(next(iter(stopped))["input_ids"], next(whole)["input_ids"][1::2])
    resumed.load_state_dict(through_a_file(stopped.state_dict()))
    batch = next(iter(resumed))
    assert torch.equal(batch["labels"], next(whole)["labels"][5:6])
    assert torch.equal(batch["labels"][0], mix[next(islice(resumed.sampler, 1, None))]["labels"])
    sizes = {"n_positions": 2048, "n_embd": 8, "n_layer": 1, "n_head": 1}
    model = GPT2LMHeadModel(GPT2Config(vocab_size=len(tokenizer), **sizes)).eval()
    model(**batch, use_cache=False).loss.backward()
    assert model.lm_head.weight.grad.abs().sum() > 0
