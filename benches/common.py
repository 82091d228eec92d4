"""What the Python benchmarks share."""

import contextlib
import gzip
import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import numpy.typing as npt

TARGET = Path(__file__).parents[1] / "target"
COMMAND = str(TARGET / "release" / "ringfeed")
FASHION = TARGET / "fashion-mnist"


def fashion_mnist() -> tuple[npt.NDArray[np.uint8], npt.NDArray[np.uint8]]:
    """The training images, flattened, and their labels."""

    def read(name: str, header: int) -> npt.NDArray[np.uint8]:
        return np.frombuffer(gzip.decompress((FASHION / name).read_bytes()), np.uint8, offset=header).copy()

    return read("train-images-idx3-ubyte.gz", 16).reshape(-1, 784), read("train-labels-idx1-ubyte.gz", 8)


def train_command(folder: str, *arguments: object, hidden: str = "256,128,100") -> list[str]:
    """The benchmarks' training job: three hidden layers, Adam, batches of 256."""
    recipe = ["--hidden", hidden, "--optimizer", "adam", "--batch-size", "256"]
    return [COMMAND, "train", *map(str, arguments), *recipe, "--out", folder, "--overwrite", "--json"]


def summary(command: list[str]) -> dict[str, float]:
    """Runs the command to its end."""
    figures: dict[str, float] = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return figures


def family(pid: int) -> dict[str, int]:
    """A process and its descendants, by name."""
    found = {Path(f"/proc/{pid}/comm").read_text().strip(): pid}
    for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
        found |= family(int(child))
    return found


@contextlib.contextmanager
def running(*arguments: object) -> Iterator[tuple[subprocess.Popen[bytes], str]]:
    """A run whose processes have all started, and its folder."""
    with tempfile.TemporaryDirectory(dir=FASHION.parent) as folder:
        quiet = subprocess.DEVNULL
        with subprocess.Popen(train_command(folder, *arguments), stdout=quiet, stderr=quiet) as owner:
            try:
                while "rf:logger" not in family(owner.pid):
                    assert owner.poll() is None
                    time.sleep(0.01)
                yield owner, folder
            finally:
                owner.terminate()


def medians(measures: dict[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """The methods take turns, and the first turn only warms up."""
    figures: dict[str, list[float]] = {name: [] for name in measures}
    for _ in range(1 + rounds):
        for name, measure in measures.items():
            figures[name].append(measure())
            # Lets workers finish what they had been given.
            time.sleep(0.2)
    return {name: statistics.median(values[1:]) for name, values in figures.items()}
