"""Trains a small GPT-2 on this repository's prose and code, and goes on with any number of ranks.

    torchrun --standalone --nproc-per-node 2 examples/gpt2_elastic.py runs/gpt2   # kill it at any time
    python examples/gpt2_elastic.py runs/gpt2                                     # one rank does the rest

Every step has the same rows however many ranks share them, so the weights end the same within rounding.
"""

import os
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel

import ringfeed

ROOT = Path(__file__).resolve().parents[1]
STEPS, SAVE_EVERY, GLOBAL_BATCH, ROW_LENGTH = 300, 5, 8, 128
END_TOKEN = 256


def byte_tokenizer() -> Tokenizer:
    """A token for each byte. It needs no download, and any transformers tokenizer can take its place."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return tokenizer


def mixed_rows() -> ringfeed.Mix:
    prose = ringfeed.Text(ROOT / "docs/reference/*.md", byte_tokenizer())
    code = ringfeed.Text(ROOT / "src/loader/*.rs", byte_tokenizer(), whole_files=True)
    sources = [
        ringfeed.Pack(prose, ROW_LENGTH, "best-fit", end_token=END_TOKEN),
        ringfeed.Pack(code, ROW_LENGTH, end_token=END_TOKEN),
    ]
    return ringfeed.Mix(sources, weights=[0.7, 0.3], length=STEPS * GLOBAL_BATCH)


def join() -> None:
    """Each of torchrun's attempts gets keys of its own, or it could read the addresses of dead ranks."""
    store, rank, world = next(dist.rendezvous("env://")) if "RANK" in os.environ else (dist.HashStore(), 0, 1)
    attempt = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
    dist.init_process_group("gloo", store=attempt, rank=rank, world_size=world)


def learn(model: torch.nn.Module, optimizer: torch.optim.Optimizer, batch: Any, step: int) -> None:
    # The loss is the mean over all ranks' tokens, so it does not depend on how the ranks share the rows.
    tokens = (batch["labels"][:, 1:] != -100).sum()
    dist.all_reduce(tokens)
    # Only with no cache does transformers keep the documents of a row apart.
    loss = model(**batch, use_cache=False, num_items_in_batch=tokens / dist.get_world_size()).loss
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if dist.get_rank() == 0 and step % 10 == 0:
        print(f"step {step} on {dist.get_world_size()} ranks: loss {loss.item():.3f}", flush=True)


def train(folder: Path) -> None:
    join()
    if GLOBAL_BATCH % dist.get_world_size():
        raise ValueError(f"the number of ranks must divide {GLOBAL_BATCH}")
    torch.manual_seed(0)
    settings: dict[str, Any] = {"n_positions": ROW_LENGTH, "n_embd": 64, "n_layer": 2, "n_head": 2}
    settings |= {"vocab_size": END_TOKEN + 1, "bos_token_id": END_TOKEN, "eos_token_id": END_TOKEN}
    settings |= dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
    gpt2 = GPT2LMHeadModel(GPT2Config(**settings))
    optimizer = torch.optim.AdamW(gpt2.parameters(), lr=1e-3, eps=1e-6)
    mix, batch_size = mixed_rows(), GLOBAL_BATCH // dist.get_world_size()
    loader: ringfeed.DataLoader[Any] = ringfeed.DataLoader(
        mix, batch_size, sampler=ringfeed.DistributedSampler(mix), num_workers=2
    )

    folder.mkdir(parents=True, exist_ok=True)
    path, done = folder / "checkpoint.pt", 0
    if path.exists():
        saved = torch.load(path, weights_only=True)
        gpt2.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        loader.load_state_dict(saved["loader"])
        done = saved["step"]

    model = torch.nn.parallel.DistributedDataParallel(gpt2)
    for step, batch in enumerate(loader, done + 1):
        learn(model, optimizer, batch, step)
        # The first rank's state serves any number of ranks, so the others need not take part.
        if dist.get_rank() == 0 and step % SAVE_EVERY == 0:
            weights = {"model": gpt2.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save({**weights, "loader": loader.state_dict(), "step": step}, path.with_suffix(".part"))
            os.replace(path.with_suffix(".part"), path)
    dist.destroy_process_group()


if __name__ == "__main__":
    train(Path(sys.argv[1]))
