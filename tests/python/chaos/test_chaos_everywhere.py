"""Every mode, while its processes are killed and suspended at random: no hang, orphan or wrong result.

RINGFEED_CHAOS_FAULTS, the faults in each mode, and RINGFEED_CHAOS_SEED turn this into the long test.
"""

import io
import json
import signal
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

from helpers.chaos import with_random_faults
from helpers.command import COMMAND, history, metrics, model_bytes, ringfeed, train
from helpers.network import address
from helpers.paths import SCRIPTS
from helpers.waiting import eventually


@pytest.mark.parametrize("strategy", ["single", "sync", "async", "importance"])
def test_train(strategy):
    flags = ["--strategy", strategy, "--hidden", 32, "--log-every", 23, "--deadline", 1]
    command = [COMMAND, "train", *flags, "--server-timeout", 1, "--epochs", 10**7, "--out", "run", "--json"]
    with with_random_faults(command, "run/metrics.jsonl", 130) as process:
        process.send_signal(signal.SIGINT)
    epochs = json.load(process.stdout)["epochs"] + 20
    assert train("--resume", "--epochs", epochs, "--deadline", 300)["test_accuracy"] > 0.9
    assert [line["step"] for line in metrics()] == list(range(23, 23 * epochs + 1, 23))
    if strategy in ("single", "sync"):
        train(*flags, "--epochs", epochs, out="calm")
        assert model_bytes() == model_bytes("calm") and history() == history("calm")


@pytest.mark.parametrize("algorithm", ["a2c", "ppo", "impala"])
def test_rl(algorithm):
    flags = [
        "--algo",
        algorithm,
        "--workers",
        2,
        "--deadline",
        1,
        "--target-return",
        501,
        "--max-steps",
        10**10,
    ]
    with with_random_faults(
        [COMMAND, "rl", *flags, "--out", "run", "--json"], "run/metrics.jsonl", 130
    ) as process:
        process.send_signal(signal.SIGINT)
    steps = [line["step"] for line in metrics()]
    assert steps == sorted(set(steps)) and steps[-1] <= json.load(process.stdout)["steps"]
    returns = [line["mean_return"] for line in metrics() if line["episodes"]]
    assert returns and all(0 < mean <= 500 for mean in returns)


LOADERS = ["loader", "stalling_loader", "stream", "compiled", "remote", "packed_text", "mixed_tables"]
ENVIRONMENTS = ["environments", "first_ready_environments", "hosted_environments"]


@pytest.mark.parametrize("part", [*LOADERS, *ENVIRONMENTS, "pool", "bridge"])
def test_package(part):
    addresses = [address(), address()] if part == "bridge" else []
    with with_random_faults([sys.executable, SCRIPTS / "under_chaos.py", part, *addresses], "progress"):
        Path("enough").touch()


def test_serve():
    train("--epochs", 1)
    np.save("x.npy", x := np.random.default_rng(0).integers(0, 16, (300, 64)))
    expected = [line.split(",")[0] for line in ringfeed("predict", "run", "x.npy").stdout.split()[1:]]
    where, opener = address(), urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def client(rows):
        np.save(body := io.BytesIO(), x[:rows])
        eventually(
            lambda: "LISTEN" in {link.status for link in psutil.net_connections() if link.laddr.port == port}
        )
        while not Path("enough").exists():
            assert (
                json.load(opener.open(f"http://{where}/predict", body.getvalue()))["predictions"]
                == expected[:rows]
            )
            Path("progress").touch()

    port = int(where.split(":")[1])
    command = [COMMAND, "serve", "run", "--port", port, "--workers", 3, "--batch-size", 16, "--deadline", 1]
    with ThreadPoolExecutor() as threads:
        clients = [threads.submit(client, rows) for rows in (1, 300)]
        try:
            with with_random_faults(command, "progress", 143) as process:
                Path("enough").touch()
                assert [future.result() for future in clients] == [None] * 2
                process.terminate()
        finally:
            Path("enough").touch()


def test_pipeline():
    np.save("x.npy", np.zeros((1000, 2)))
    Path("pipeline.toml").write_text("""deadline = 1
        queues = { rows = {}, batches = {} }
        [components]
        source.read = { type = "read", path = "x.npy", repeat = true, output = "rows" }
        middle.batch = { type = "batch", size = 7, input = "rows", output = "batches" }
        sink.write = { type = "write", path = "out.csv", input = "batches" }
    """)
    with with_random_faults(
        [COMMAND, "run", "pipeline.toml", "--json", "--out", "logs"], "out.csv", 143
    ) as process:
        process.terminate()
    rows = np.loadtxt("out.csv", skiprows=1)
    assert np.array_equal(rows, np.arange(json.load(process.stdout)["routines"][2]["steps"]) % 1000)
