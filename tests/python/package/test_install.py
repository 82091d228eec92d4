"""The package and the crate as users get them: outside the checkout, and with nothing but NumPy."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from helpers.command import last_logged
from helpers.manual import blocks
from helpers.paths import ROOT
from helpers.processes import run
from helpers.waiting import eventually

# Quick to build, with most of the dependencies that `bin/test` has compiled already.
QUICK = ["--profile", "dev", "--config", "profile.dev.package.ringfeed.opt-level=0"]
QUICK += ["--config", "profile.dev.package.ringfeed-python.opt-level=0"]
BUILD = os.environ | {"CARGO_TARGET_DIR": str(ROOT / "target"), "MATURIN_PEP517_ARGS": " ".join(QUICK)}
MATURIN = Path(sys.executable).with_name("maturin")

builds_anew = pytest.mark.skipif(
    "RINGFEED_EVERY_INSTALL" not in os.environ, reason="compiles the crate again: set RINGFEED_EVERY_INSTALL"
)

NUMPY_ALONE = """
import importlib.util, os, pathlib, pickle, signal, warnings
import numpy as np, ringfeed

assert not importlib.util.find_spec("torch")
assert {"py.typed", "_native.pyi"} <= {file.name for file in pathlib.Path(ringfeed.__file__).parent.iterdir()}

class Samples:
    def __len__(self):
        return 21

    def __getitem__(self, index):
        if index == 9 and ringfeed.get_worker_info() and not os.path.exists("died"):
            open("died", "w").close()
            os.kill(os.getpid(), signal.SIGKILL)
        return {"x": np.full((200, 200), index, np.float32), "y": (index, str(index)), 3: np.random.rand()}

class Stream:
    def __iter__(self):
        return iter(range(ringfeed.get_worker_info().id, 10, 2))

def make(workers):
    return ringfeed.DataLoader(Samples(), 4, shuffle=True, num_workers=workers)

warnings.simplefilter("ignore")
np.random.seed(0)
batches, states = zip(*((batch, loader.state_dict()) for loader in [make(2)] for batch in loader))
order = np.concatenate([batch["y"][0] for batch in batches])
assert sorted(order) == list(range(21)) != list(order) and len(make(0)) == len(batches) == 6
for batch in batches:
    assert type(batch["x"]) is np.ndarray and batch["x"].dtype == np.float32
    assert (batch["x"].T == batch["y"][0]).all() and batch["y"][1] == tuple(map(str, batch["y"][0]))
(loader := make(3)).load_state_dict(states[1])
assert [batch[3].tolist() for batch in loader] == [batch[3].tolist() for batch in batches[2:]]
np.random.seed(0)
assert np.array_equal(np.concatenate([batch["y"][0] for batch in make(0)]), order)
stream = ringfeed.DataLoader(Stream(), 3, num_workers=2, drop_last=True)
assert [batch.tolist() for batch in stream] == [[0, 2, 4], [1, 3, 5]]
for options in ({"batch_size": 0}, {"shuffle": True, "sampler": [0]}, {"persistent_workers": True}):
    try:
        ringfeed.DataLoader(Samples(), **options)
    except ValueError:
        continue
    raise AssertionError(options)
with ringfeed.Logger("logs") as logger:
    logger.image("x", batches[0]["x"][0], 0)
"""


def build_wheel():
    flags = ["--locked", *QUICK, "--compatibility", "linux", "--compression-method", "stored"]
    run([MATURIN, "build", *flags, "--out", Path.cwd()], cwd=ROOT, env=BUILD)
    (wheel,) = Path().glob("ringfeed-*-cp311-abi3-*.whl")
    return wheel


def build_manylinux_wheel():
    run([ROOT / "bin/wheel"])
    return max((ROOT / "target/wheels").glob("ringfeed-*-abi3-manylinux_2_28_*.whl"), key=os.path.getmtime)


def pack_sources():
    run([MATURIN, "sdist", "--out", Path.cwd()], cwd=ROOT)
    (archive,) = Path().glob("ringfeed-*.tar.gz")
    return archive


def commit_sources():
    sources = [
        "Cargo.toml",
        "Cargo.lock",
        "pyproject.toml",
        "README.md",
        ".gitignore",
        "LICENSE-MIT",
        "build.rs",
    ]
    for folder in ("src", "bin", "python", "benches", "examples", "tests", "proto"):
        shutil.copytree(ROOT / folder, Path("source", folder))
    for file in sources:
        shutil.copy(ROOT / file, "source")
    git = ["git", "-C", "source", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "Test"]):
        run(git + arguments)
    return f"git+{Path('source').resolve().as_uri()}"


@pytest.mark.parametrize(
    "source",
    [
        build_wheel,
        *(
            pytest.param(own, marks=builds_anew)
            for own in (build_manylinux_wheel, pack_sources, commit_sources)
        ),
    ],
)
@pytest.mark.long
def test_the_package_and_its_command_work_with_numpy_alone(source):
    clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    run([sys.executable, "-m", "venv", "--without-pip", "venv"])
    run([sys.executable, "-m", "pip", "--python", "venv", "install", "--no-compile", source()], env=BUILD)
    # Nothing that is installed may need a compiler or any other program.
    clean["PATH"] = ""
    run(["venv/bin/python", "-c", NUMPY_ALONE], env=clean)
    example = next(block.text for block in blocks(ROOT / "README.md") if block.language == "python")
    lines = ["dataset = [([n], n) for n in range(300)]", example, "print(state['delivered'], len(labels))"]
    assert run(["venv/bin/python", "-c", "\n".join(lines)], env=clean).stdout == "2 44\n"

    command = ["venv/bin/ringfeed", "train", "--out", "run", "--json", "--epochs"]
    with subprocess.Popen([*command, "100000"], env=clean, stdout=subprocess.PIPE) as training:
        try:
            eventually(lambda: Path("run/metrics.jsonl").exists() and last_logged()["step"])
        finally:
            training.send_signal(signal.SIGINT)
        assert json.load(training.stdout)["status"] == "interrupted" and training.wait() == 130


def test_cargo_accepts_the_source_distribution():
    shutil.unpack_archive(pack_sources(), "unpacked")
    (manifest,) = Path().glob("unpacked/*/python/Cargo.toml")
    assert "ringfeed v" in run(["cargo", "tree", "--manifest-path", manifest]).stdout


@builds_anew
def test_the_packaged_crate_installs_and_trains():
    run(
        ["cargo", "package", "--locked", "--no-verify", "--allow-dirty", "--target-dir", Path.cwd()], cwd=ROOT
    )
    shutil.unpack_archive(next(Path("package").glob("ringfeed-*.crate")), format="gztar")
    (source,) = Path().glob("ringfeed-*")
    flags = ["--locked", *QUICK, "--features", "bridge", "--root", Path.cwd()]
    run(["cargo", "install", *flags, "--path", source], env=BUILD)
    assert json.loads(run(["bin/ringfeed", "train", "--epochs", 1, "--json"]).stdout)["status"] == "finished"
