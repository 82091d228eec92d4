"""Data-parallel training that goes on, with the same result, after any rank is killed.

    torchrun --standalone --nproc-per-node 2 --max-restarts 3 examples/torchrun_resume.py runs/torchrun

On several machines, give torchrun `--nnodes` and `--rdzv-endpoint`, and a folder that all of them share.
"""

import os
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import Dataset, DistributedSampler

from ringfeed import DataLoader

EPOCHS, BATCH_SIZE, SAVE_EVERY = 3, 8, 5


class NoisyPoints(Dataset[Any]):
    def __len__(self) -> int:
        return 256

    def __getitem__(self, index: int) -> dict[str, Any]:
        # The noise comes from torch's global generator, and a resumed run draws the same again.
        point = torch.tensor([index / 256, index % 7 / 7]) + 0.01 * torch.randn(2)
        return {"x": point, "y": point.sum(0, keepdim=True)}


def learn(model: torch.nn.Module, optimizer: torch.optim.Optimizer, batch: Any, step: int) -> None:
    loss = torch.nn.functional.mse_loss(model(batch["x"]), batch["y"])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if dist.get_rank() == 0 and step % 10 == 0:
        print(f"step {step}: loss {loss.item():.5f}", flush=True)


def save(path: Path, shared: dict[str, Any], loader: DataLoader[Any]) -> None:
    """One file holds every rank's part, so a kill cannot leave the ranks at different steps."""
    ranks: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(ranks, {"loader": loader.state_dict(), "random": torch.get_rng_state()})
    if dist.get_rank() == 0:
        torch.save({**shared, "ranks": ranks}, path.with_suffix(".part"))
        os.replace(path.with_suffix(".part"), path)


def join() -> None:
    """Each attempt gets keys of its own, or it could read the addresses of ranks that have died."""
    store, rank, world = next(dist.rendezvous("env://"))
    attempt = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=attempt, rank=rank, world_size=world)


def train(dataset: Dataset[Any], folder: Path) -> None:
    join()
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    sampler: DistributedSampler[Any] = DistributedSampler(dataset)
    loader: DataLoader[Any] = DataLoader(dataset, BATCH_SIZE, sampler=sampler, num_workers=2)

    folder.mkdir(parents=True, exist_ok=True)
    path, first_epoch, step = folder / "checkpoint.pt", 0, 0
    if path.exists():
        saved = torch.load(path, weights_only=True)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        loader.load_state_dict(saved["ranks"][dist.get_rank()]["loader"])
        torch.set_rng_state(saved["ranks"][dist.get_rank()]["random"])
        first_epoch, step = saved["epoch"], saved["step"]

    for epoch in range(first_epoch, EPOCHS):
        sampler.set_epoch(epoch)
        for batch in loader:
            step += 1
            learn(model, optimizer, batch, step)
            if step % SAVE_EVERY == 0:
                weights = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                save(path, {**weights, "epoch": epoch, "step": step}, loader)

    if dist.get_rank() == 0:
        torch.save(model.module.state_dict(), folder / "model.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    train(NoisyPoints(), Path(sys.argv[1]))
