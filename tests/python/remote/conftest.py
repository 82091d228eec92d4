import os

import pytest

from helpers.stores import Store


@pytest.fixture(autouse=True)
def without_the_machines_credentials(monkeypatch, tmp_path):
    for name in os.environ:
        if name.startswith(("AWS_", "AZURE_", "GOOGLE_", "HF_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RINGFEED_CACHE", ".cache")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("NO_GCE_CHECK", "true")


@pytest.fixture
def store():
    """Serves the folder `data`."""
    with Store() as store:
        yield store
