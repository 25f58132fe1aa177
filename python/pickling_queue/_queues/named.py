"""Opening a name that another program is yet to create."""

import math
import time
from collections.abc import Callable
from typing import TypeVar

C = TypeVar("C")


def channel_named(open_channel: Callable[[str], C], name: str, timeout: float | None) -> C:
    """Tries until the name is there, since the kernel has no way to wait for that."""
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    while True:
        try:
            return open_channel(name)
        except FileNotFoundError:
            if time.monotonic() >= deadline:
                raise
        time.sleep(0.01)
