"""`SimpleQueue`, on which the standard pool runs."""

from __future__ import annotations

from multiprocessing import context
from typing import TypeVar

from .._pickling.reducers import Table
from .base import BaseQueue, channel_of

T = TypeVar("T")

# The standard SimpleQueue is a pipe of 64 KiB, and its shortest message takes 8 bytes.
_SIMPLE_MESSAGES = 8192
SIMPLE_BYTES = 16 << 20


class SimpleQueue(BaseQueue[T]):
    """A `multiprocessing.SimpleQueue`, with the strengths of `Queue`.

    Args:
        ctx, reducers: As for `Queue`.
        capacity_bytes: `put` waits while this many bytes, or 8,192 messages, are unread.

    >>> queue = pq.SimpleQueue()
    >>> queue.put((1, 2))
    >>> queue.get()
    (1, 2)
    """

    __module__ = "pickling_queue"

    def __init__(
        self,
        *,
        ctx: context.BaseContext | None = None,
        capacity_bytes: int | None = SIMPLE_BYTES,
        reducers: Table | None = None,
    ) -> None:
        self._create(channel_of(_SIMPLE_MESSAGES, capacity_bytes), ctx, reducers)

    def put(self, obj: T) -> None:
        """Adds a snapshot of `obj`. `None`, the usual signal to stop, never waits for room."""
        self._put_or_stop(obj)

    def get(self) -> T:  # type: ignore[override]
        """Takes the oldest message, waiting for one if need be."""
        return self._get()

    def empty(self) -> bool:
        """Whether no message is unread. A peer may change that at any moment."""
        return self._channel.waiting() == 0

    def close(self) -> None:
        """Gives up the queue in this process. What it has put stays there for the others."""
        self._channel.close()
        self._pauses.wake_all()
