"""The arguments that `ringfeed.DataLoader` has beyond PyTorch's."""

from dataclasses import dataclass
from typing import Any, Literal, Self

OnError = Literal["raise", "skip"]
OnMismatch = Literal["raise", "skip", "continue"]


@dataclass(frozen=True)
class Options:
    """The checked options. `DataLoader` describes each."""

    on_error: OnError = "raise"
    max_skipped: int = 100
    on_mismatch: OnMismatch = "raise"
    allow_duplicates: bool = False
    snapshot_every_n_steps: int | None = 1

    def __post_init__(self) -> None:
        if self.on_error not in ("raise", "skip"):
            raise ValueError(f'on_error should be "raise" or "skip", but got {self.on_error!r}')
        if self.max_skipped is None or self.max_skipped < 0:
            raise ValueError(f"max_skipped should be a non-negative number, but got {self.max_skipped!r}")
        if self.on_mismatch not in ("raise", "skip", "continue"):
            raise ValueError(
                f'on_mismatch should be "raise", "skip" or "continue", but got {self.on_mismatch!r}'
            )
        if (self.snapshot_every_n_steps or 0) < 0:
            raise ValueError(
                "snapshot_every_n_steps should be a non-negative number or None, "
                f"but got {self.snapshot_every_n_steps!r}"
            )

    @classmethod
    def of(cls, loader: Any) -> Self:
        """The options as the loader's attributes have them now."""
        return cls(**{name: getattr(loader, name, default) for name, default in vars(cls()).items()})
