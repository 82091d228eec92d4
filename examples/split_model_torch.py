"""Two parties train one PyTorch model. Each has half of every image, and only the leader has the labels.

`python split_model_torch.py [PORT PORT]` runs both. It needs scikit-learn, for its digits.
"""

import multiprocessing
import sys

import torch
from sklearn.datasets import load_digits
from torch import nn

import ringfeed

digits = load_digits()
IMAGES, LABELS = torch.tensor(digits.images / 16, dtype=torch.float32), torch.tensor(digits.target)
BATCHES = torch.randint(1400, (600, 64), generator=torch.Generator().manual_seed(0))
TEST = torch.arange(1400, len(LABELS))


def follow(listen: str, peer: str) -> None:
    pixels, bottom = IMAGES[:, :, 4:].flatten(1), nn.Sequential(nn.Linear(32, 32), nn.ReLU())
    optimizer = torch.optim.Adam(bottom.parameters(), 0.01)
    with ringfeed.Bridge("follower", listen, peer, app_id="digits") as bridge:
        bridge.connect()
        for rows in [*BATCHES, TEST]:
            bridge.start()
            bridge.send("activations", activations := bottom(pixels[rows]))
            if rows is not TEST:
                optimizer.zero_grad()
                activations.backward(torch.from_numpy(bridge.receive("gradients")))
                optimizer.step()
            bridge.commit()


def lead(listen: str, peer: str) -> None:
    pixels, bottom = IMAGES[:, :, :4].flatten(1), nn.Sequential(nn.Linear(32, 32), nn.ReLU())
    top = nn.Linear(64, 10)
    optimizer = torch.optim.Adam([*bottom.parameters(), *top.parameters()], 0.01)
    with ringfeed.Bridge("leader", listen, peer, app_id="digits") as bridge:
        bridge.connect()
        for rows in [*BATCHES, TEST]:
            bridge.start()
            theirs = torch.from_numpy(bridge.receive("activations")).requires_grad_()
            logits = top(torch.cat([bottom(pixels[rows]), theirs], dim=1))
            if rows is not TEST:
                optimizer.zero_grad()
                torch.autograd.backward(nn.functional.cross_entropy(logits, LABELS[rows]))
                bridge.send("gradients", theirs.grad)
                optimizer.step()
            bridge.commit()
    print(f"test accuracy {(logits.argmax(dim=1) == LABELS[TEST]).float().mean():.4f}")


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    here, there = (f"127.0.0.1:{port}" for port in sys.argv[1:] or (7001, 7002))
    follower = multiprocessing.get_context("fork").Process(target=follow, args=(there, here), daemon=True)
    follower.start()
    lead(here, there)
    follower.join()
