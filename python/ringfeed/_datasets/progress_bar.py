"""Shows how far tokenising has got."""

import sys
from datetime import timedelta
from time import monotonic
from typing import Self

_WIDTH = 24
# The seconds before the first report, between two on a terminal, and between two lines of a log.
_DELAY, _BAR_INTERVAL, _LINE_INTERVAL = 1.0, 0.2, 10.0


class ProgressBar:
    """A bar on a terminal or in a notebook, and otherwise a line now and then. A short job shows nothing."""

    def __init__(self) -> None:
        self._due, self._is_shown = monotonic() + _DELAY, False
        self._first: tuple[float, int] | None = None
        """The time and the bytes of the first report. What the cache had by then says nothing of the rate."""
        self._total = 0
        self._is_bar = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if self._is_shown and kind is None:
            self._show(self._total, "")
        if self._is_shown and self._is_bar:
            print(file=sys.stderr)

    def __call__(self, done: int, total: int) -> None:
        now = monotonic()
        since, before = self._first = self._first or (now, done)
        if now < self._due:
            return
        self._due = now + (_BAR_INTERVAL if self._is_bar else _LINE_INTERVAL)
        self._total, self._is_shown = total, True
        seconds = round((now - since) * (total - done) / (done - before)) if done > before else None
        self._show(done, "" if seconds is None else f", {timedelta(seconds=seconds)} left")

    def _show(self, done: int, left: str) -> None:
        share = done / self._total if self._total else 1
        figures = f"{share:.0%} of {self._total / 1e6:,.0f} MB{left}"
        if self._is_bar:
            bar = "#" * int(share * _WIDTH)
            print(
                f"\rringfeed: tokenising [{bar:{_WIDTH}}] {figures:34}", end="", file=sys.stderr, flush=True
            )
        else:
            print(f"ringfeed: tokenised {figures}", file=sys.stderr, flush=True)
