"""Waiting for a condition instead of for a time."""

import time


def eventually(condition, limit=60):
    """Returns the first true result of `condition`, which it asks less often if asking is costly."""
    deadline = time.monotonic() + limit
    while True:
        before = time.thread_time()
        if result := condition():
            return result
        assert time.monotonic() < deadline, "waited in vain"
        cost = time.thread_time() - before
        time.sleep(min(0.002 + 5 * cost, 0.05))
