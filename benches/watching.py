"""What being watched costs: the processor time of the observer, as a share of the run's."""

import os
import subprocess
import tempfile
import termios
import time
from pathlib import Path

from common import COMMAND, FASHION, family, medians, running, summary, train_command

SECONDS, ROUNDS = 10, 41


def cpu_seconds(pid: int) -> float:
    threads = Path(f"/proc/{pid}/task").iterdir()
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        flags = ["--trace", f"{scratch}/trace.json", "--metrics-port", 0]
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

        def speed(*more: object) -> float:
            return summary(train_command(scratch, FASHION, "--epochs", 3, *more))["samples_per_second"]

        plain, watched = medians({"plain": speed, "watched": lambda: speed(*flags)}, ROUNDS).values()
        print(f"Samples/s: {plain:,.0f} alone, and {watched:,.0f} with both flags, {watched / plain:.3f}×")


if __name__ == "__main__":
    main()
