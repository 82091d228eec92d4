"""Two ranks under Ray Train, whose loaders have their workers on any of the cluster's nodes.

    python examples/ray_train.py /shared/runs/points

It joins the cluster that this machine belongs to, which needs three free CPUs or more. If a rank is killed,
Ray Train starts the ranks again, and they go on at the exact batch of the last checkpoint.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import ray
import torch
import torch.distributed as dist
from ray import train
from ray.train.torch import TorchTrainer, prepare_model

import ringfeed

EPOCHS, BATCH_SIZE, SAVE_EVERY = 2, 8, 16


class NoisyPoints(torch.utils.data.Dataset[Any]):
    def __len__(self) -> int:
        return 512

    def __getitem__(self, index: int) -> dict[str, Any]:
        point = torch.tensor([index / 512, index % 7 / 7]) + 0.01 * torch.randn(2)
        return {"index": index, "x": point, "y": point.sum(0, keepdim=True)}


def save(state: dict[str, Any], loss: float) -> None:
    """With ringfeed's sampler, one rank's state of the loader serves all ranks."""
    with tempfile.TemporaryDirectory() as folder:
        torch.save(state, Path(folder, "state.pt"))
        is_first = train.get_context().get_world_rank() == 0
        checkpoint = train.Checkpoint.from_directory(folder) if is_first else None
        train.report({"loss": loss, "seen": state["seen"]}, checkpoint)


def train_rank() -> None:
    torch.manual_seed(0)
    model = prepare_model(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    # The sampler finds the rank by itself. `prepare_data_loader` is not needed.
    dataset = NoisyPoints()
    sampler: ringfeed.DistributedSampler[Any] = ringfeed.DistributedSampler(dataset)
    loader: ringfeed.DataLoader[Any] = ringfeed.DataLoader(
        dataset, BATCH_SIZE, sampler=sampler, num_workers=2, engine="ray"
    )

    first_epoch, step, seen = 0, 0, []
    if checkpoint := train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            saved = torch.load(Path(folder, "state.pt"), weights_only=True)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        loader.load_state_dict(saved["loader"])
        first_epoch, step, seen = saved["epoch"], saved["step"], saved["seen"]

    for epoch in range(first_epoch, EPOCHS):
        sampler.set_epoch(epoch)
        for batch in loader:
            loss = torch.nn.functional.mse_loss(model(batch["x"]), batch["y"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            if epoch == EPOCHS - 1:
                shares = [torch.empty_like(batch["index"]) for _ in range(dist.get_world_size())]
                dist.all_gather(shares, batch["index"])
                seen += torch.cat(shares).tolist()
            if step % SAVE_EVERY == 0:
                parts = {"model": model, "optimizer": optimizer, "loader": loader}
                states = {name: part.state_dict() for name, part in parts.items()}
                save(states | {"epoch": epoch, "step": step, "seen": seen}, loss.item())


if __name__ == "__main__":
    ray.init(address="auto")
    failures = train.FailureConfig(max_failures=3)
    run = train.RunConfig(storage_path=str(Path(sys.argv[1]).absolute()), failure_config=failures)
    scaling = train.ScalingConfig(num_workers=2)
    figures = TorchTrainer(train_rank, scaling_config=scaling, run_config=run).fit().metrics
    print(
        f"the last epoch's samples: {len(figures['seen'])}, different: {len(set(figures['seen']))}, ", end=""
    )
    print(f"loss: {figures['loss']:.5f}")
