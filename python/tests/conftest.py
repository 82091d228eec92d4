import gc

import pytest
from support import ours
from waiting import eventually


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "ignore:This DataLoader will create")


@pytest.fixture(autouse=True)
def leaves_no_process(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    # Exceptions that a test has caught keep iterators alive, in cycles.
    eventually(lambda: not ours() or (gc.collect() and False), limit=20)
