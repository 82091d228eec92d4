"""Waiting for a condition instead of for a time."""

import time


def eventually(condition, limit=60):
    deadline = time.monotonic() + limit
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.002)
    return result
