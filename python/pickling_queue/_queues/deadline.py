"""Timeouts, as the native module takes them."""

import time

#: The deadline of a call that does not wait.
NOW = 0.0


def deadline_of(block: bool, timeout: float | None) -> float | None:
    """A value of `time.monotonic()`, `NOW`, or `None` for no deadline."""
    if timeout is None:
        return None if block else NOW
    return time.monotonic() + timeout if block and timeout > 0 else NOW
