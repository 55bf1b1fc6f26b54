"""How long a wait may take."""

MIN_RATE = 100e6
"""Bytes a second. A tier that is slower than this misses its deadlines on large hits."""


def allowance(timeout: float, size: int) -> float:
    """Seconds for work that moves `size` bytes."""
    return timeout + size / MIN_RATE
