"""Opening a name that another program is yet to create."""

import math
import time

from .._native import Channel


def channel_named(name: str, timeout: float | None, is_broadcast: bool = False) -> Channel:
    """It tries until the name is there, since the kernel has no way to wait for that."""
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    while True:
        try:
            return Channel.open(name, is_broadcast=is_broadcast)
        except FileNotFoundError:
            if time.monotonic() >= deadline:
                raise
        time.sleep(0.01)
