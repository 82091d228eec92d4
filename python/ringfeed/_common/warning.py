"""How ringfeed warns."""

import warnings


def warn(message: str) -> None:
    """Gives a `RuntimeWarning`, which is shown even if Python has shown the same words before."""
    warnings.warn_explicit(f"ringfeed: {message}", RuntimeWarning, "<ringfeed>", 0, module="ringfeed")
