"""`DataLoader`: its iterator and saved state in the trainer, and what its workers do."""

from .._old_pickles import find_class as __getattr__  # noqa: F401
