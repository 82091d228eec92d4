"""What being watched costs: the observer's share of the processor time, and the run's speed."""

import os
import random
import subprocess
import tempfile
import termios
import time
from pathlib import Path
from statistics import median

from common import COMMAND, FASHION, family, running, summary, train_command

SECONDS, ROUNDS = 10, 101


def cpu_seconds(pid: int) -> float:
    threads = Path(f"/proc/{pid}/task").iterdir()
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9


def compare(folder: str, flags: list[object]) -> None:
    """The machine drifts by more than the cost, so runs are paired by round, beside a control."""
    methods = {"plain": [], "control": [], "watched": flags}
    speeds: dict[str, list[float]] = {name: [] for name in methods}
    for _ in range(ROUNDS):
        for name in random.sample(list(methods), len(methods)):
            command = train_command(folder, FASHION, "--epochs", 3, *methods[name])
            speeds[name].append(summary(command)["samples_per_second"])
    for name in ("watched", "control"):
        of_medians = median(speeds[name]) / median(speeds["plain"])
        paired = median(own / plain for own, plain in zip(speeds[name], speeds["plain"], strict=True))
        print(f"{name}: {of_medians:.3f}× by the medians, and {paired:.3f}× in the median round")


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        flags: list[object] = ["--trace", f"{scratch}/trace.json", "--metrics-port", 0]
        with running(FASHION, "--epochs", 10**5, *flags) as (owner, _):
            ours, theirs = os.openpty()
            termios.tcsetwinsize(theirs, (40, 120))
            with subprocess.Popen([COMMAND, "top", str(owner.pid)], stdin=theirs, stdout=theirs) as top:
                pids = family(owner.pid) | {"top": top.pid}
                before = {name: cpu_seconds(pid) for name, pid in pids.items()}
                os.set_blocking(ours, False)
                for _ in range(SECONDS):
                    time.sleep(1)
                    os.read(ours, 1 << 20)
                spent = {name: cpu_seconds(pid) - before[name] for name, pid in pids.items()}
                top.terminate()
        for name in ("rf:observer", "top"):
            print(f"{name} takes {100 * spent[name] / sum(spent.values()):.2f}% of the processor time")

        compare(scratch, flags)


if __name__ == "__main__":
    main()
