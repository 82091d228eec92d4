"""Apart from `harness`, whose imports and signal settings the tests' own scripts must not get."""

import time


def eventually(condition, limit=60):
    deadline = time.monotonic() + limit
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.002)
    return result
