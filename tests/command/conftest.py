import os
import subprocess

import pytest
from harness import ROOT, Run


@pytest.fixture(scope="session", autouse=True)
def built():
    if "RINGFEED" not in os.environ:
        subprocess.run([ROOT / "bin/build", "--quiet"], check=True)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def start():
    """Starts `ringfeed train` in the background, and kills what is left of it afterwards."""
    runs = []

    def start(*arguments, **options):
        runs.append(Run(*arguments, **options))
        return runs[-1]

    yield start
    for run in runs:
        run.close()


@pytest.fixture(scope="session")
def fashion():
    folder = ROOT / "target" / "fashion-mnist"
    if not folder.exists():
        assert "CI" not in os.environ
        pytest.skip("bin/setup has not fetched Fashion-MNIST")
    return folder
