"""The arena as a whole: its limit, who holds it, and its cached pages."""

from __future__ import annotations

import operator
from dataclasses import dataclass

from .. import _native
from .._stored import stored


@dataclass(frozen=True)
class ProcessStats:
    """What one process holds of the arena."""

    __module__ = "pickling_queue"

    pid: int
    #: The bytes of its blocks. A block that several processes hold counts for each.
    bytes: int
    #: Its blocks: one for each large or shared array, and one for each queue.
    blocks: int


@dataclass(frozen=True)
class QueueStats:
    """What waits in one queue."""

    __module__ = "pickling_queue"

    #: The `id` of any of its handles.
    id: int
    #: The name that it was created with, if any.
    name: str | None
    #: The id of the process that made it.
    creator: int
    #: The unread messages.
    messages: int
    #: Their pickles and arrays, in bytes.
    bytes: int
    #: How many seconds the oldest has waited. It is unknown if a stopped peer has the queue locked.
    oldest: float | None


@dataclass(frozen=True)
class ArenaStats:
    """The arena and its holders at about one moment."""

    __module__ = "pickling_queue"

    #: The bytes that some process or unread message holds.
    bytes_in_use: int
    #: The arena's other bytes: its tables, padding, and free pages that are kept for reuse.
    bytes_cached: int
    #: The most bytes that may be in use.
    bytes_limit: int
    #: The live processes, with those that hold the most first.
    processes: tuple[ProcessStats, ...]
    #: The queues of all those processes, with the fullest first.
    queues: tuple[QueueStats, ...]


@stored
def stats() -> ArenaStats:
    """Says who holds the shared memory of this process and its peers, by process and by queue.

    Getting the figures frees what dead processes held.

        for queue in pq.stats().queues:
            print(queue.id, queue.messages, queue.bytes, queue.oldest)
    """
    (in_use, cached, limit), processes, queues = _native.stats()
    return ArenaStats(
        in_use,
        cached,
        limit,
        tuple(ProcessStats(*fields) for fields in processes),
        tuple(QueueStats(*fields) for fields in queues),
    )


@stored
def trim() -> int:
    """Gives the shared memory that nobody holds back to the kernel now, and returns its bytes.

    It also goes back by itself: a second after its last use while any queue is busy or waited on,
    and when the last queue is closed. Raises `Busy` if a stopped peer keeps the arena locked for a
    second.
    """
    return _native.trim()


@stored
def set_memory_limit(size: int, /) -> None:
    """Sets how many bytes of shared memory this process and its peers may hold between them.

    The limit starts as `PICKLING_QUEUE_MEMORY_LIMIT`, or else as three quarters of the memory that
    the machine and the control group allow.
    """
    if operator.index(size) < 1:
        raise ValueError(f"the limit must be at least 1 byte, not {size}")
    _native.set_memory_limit(size)
