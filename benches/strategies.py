"""The four strategies on Fashion-MNIST: the way to one accuracy, the traces, and the server's failover."""

import json
import os
import select
import signal
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from common import FASHION, family, running, summary, train_command

ACCURACY, EPOCHS, SEEDS, FAILOVERS = 0.88, 16, 5, 40
WIDE = "800,600,400,350,250"
STRATEGIES = {"single": [], "sync": ["--learners", 2], "async": ["--learners", 2], "importance": []}

Lines = list[dict[str, Any]]


def trained(strategy: str, *flags: object, hidden: str = "256,128,100") -> tuple[dict[str, float], Lines]:
    with tempfile.TemporaryDirectory() as folder:
        arguments = [FASHION, "--strategy", strategy, *STRATEGIES[strategy], *flags]
        figures = summary(train_command(folder, *arguments, hidden=hidden))
        return figures, [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def arrival(lines: Lines) -> tuple[float, float]:
    """The steps and the seconds, without evaluation, until an epoch ends at the accuracy."""
    for line in lines:
        if line.get("test_accuracy", 0) >= ACCURACY:
            phases = ["data", "gradient", "update", "bookkeeping"]
            return line["step"], sum(line[f"seconds/{phase}"] for phase in phases)
    return float("inf"), float("inf")


def compare() -> None:
    runs = [
        {name: trained(name, "--epochs", EPOCHS, "--seed", seed) for name in STRATEGIES}
        for seed in range(SEEDS)
    ]
    print(f"| Strategy | Samples/s | Steps to {ACCURACY} | Seconds to it | Best accuracy |\n{'|---' * 5}|")
    for name in STRATEGIES:
        speed = statistics.median(run[name][0]["samples_per_second"] for run in runs)
        steps, seconds = map(statistics.median, zip(*(arrival(run[name][1]) for run in runs), strict=True))
        best = statistics.median(max(line.get("test_accuracy", 0) for line in run[name][1]) for run in runs)
        print(f"| `{name}` | {speed:,.0f} | {steps:,.0f} | {seconds:.1f} | {best:.4f} |")

    print("\n| Epoch | Ideal | In use | Age of the weights, in steps |\n|---|---|---|---|")
    for epoch in (1, 2, 4, 8, EPOCHS):
        lines = [line for run in runs for line in run["importance"][1] if line["epoch"] == epoch]
        ideal, used, uniform = (
            sum(line.get(f"trace/{name}", 0) for line in lines) for name in ("ideal", "used", "uniform")
        )
        age = statistics.median(line.get("weights/staleness_steps", 0) for line in lines)
        print(f"| {epoch} | {ideal / uniform:.2f} | {used / uniform:.2f} | {age:.0f} |")


def wide() -> None:
    print(f"\n| {WIDE} | Samples/s | Accuracy after 3 epochs |\n|---|---|---|")
    for name in STRATEGIES:
        figures, _ = trained(name, "--epochs", 3, hidden=WIDE)
        print(f"| `{name}` | {figures['samples_per_second']:,.0f} | {figures['test_accuracy']:.4f} |")


def failovers() -> list[float]:
    """Milliseconds from a server's exit to the first update that its successor logs."""
    exits = []
    with running(FASHION, "--strategy", "async", "--learners", 2, "--epochs", 10**5, "--log-every", 1) as (
        owner,
        folder,
    ):
        for _ in range(FAILOVERS):
            time.sleep(0.25)
            server = os.pidfd_open(family(owner.pid)["rf:server"])
            signal.pidfd_send_signal(server, signal.SIGKILL)
            select.select([server], [], [])
            exits.append(time.time())
            os.close(server)
        time.sleep(1)
        owner.terminate()
        owner.wait()
        times = [json.loads(line)["time"] for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    # The first line may be of an update that the dead server committed.
    return sorted(1000 * ([moment for moment in times if moment > exit][1] - exit) for exit in exits)


def main() -> None:
    compare()
    wide()
    times = failovers()
    print(
        f"\nFailover, {len(times)} times: median {statistics.median(times):.0f} ms, worst {times[-1]:.0f} ms"
    )


if __name__ == "__main__":
    main()
