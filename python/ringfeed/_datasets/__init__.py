"""The data sets that Rust reads, their sampler, and `SharedList`."""

from .._old_pickles import find_class as __getattr__  # noqa: F401
