"""How far a stream's reader has come, in memory that it shares with the worker.

    | a flag that the reader sets after each change | the items taken | the reader's state |

Only the reader's process writes the last two.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable

from .._native import Block, Flag

#: How many items a generator may be ahead of its reader.
AHEAD = 16
#: After a shutdown, the seconds that a generator waits for a reader that takes nothing.
_PATIENCE = 1.0

_TAKEN, _HAS_LEFT, _IS_CLOSING, _WORDS = 1, 2, 3, 4


class Credit:
    def __init__(self, block: Block | None = None) -> None:
        """The worker's is made from the `block` of the reader's."""
        if block is None:
            memoryview(block := Block.shared(8 * _WORDS))[:] = bytes(8 * _WORDS)
        self.block, self._flag, self._words = block, Flag(block), memoryview(block).cast("q")

    def take_one(self) -> None:
        self._words[_TAKEN] += 1
        self._flag.set()

    def leave(self) -> None:
        self._words[_HAS_LEFT] = 1
        self._flag.set()

    def close(self) -> None:
        """For a service that is shutting down, and must not wait for ever."""
        self._words[_IS_CLOSING] = 1
        self._flag.set()

    def has_left(self) -> bool:
        return bool(self._words[_HAS_LEFT])

    def wait_for_room(self, sent: int, restart_clock: Callable[[], None], limit: float) -> bool:
        """Returns whether the reader wants another item, after `sent`.

        It keeps the job's clock from reaching that `limit` meanwhile.
        """
        words, give_up_at = self._words, math.inf
        while True:
            self._flag.clear()
            restart_clock()
            if words[_HAS_LEFT] or sent - words[_TAKEN] < AHEAD:
                return not words[_HAS_LEFT]
            if (now := time.monotonic()) >= give_up_at:
                raise RuntimeError("the service was shut down while nobody read this stream")
            if words[_IS_CLOSING]:
                give_up_at = min(give_up_at, now + _PATIENCE)
            deadline = min(give_up_at, now + limit / 10)
            self._flag.wait(None if deadline == math.inf else deadline)
