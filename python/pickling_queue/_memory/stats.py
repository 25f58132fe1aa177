"""The arena as a whole: its limit, who holds it, and its cached pages."""

from __future__ import annotations

import operator
from dataclasses import dataclass

from .. import _native


@dataclass(frozen=True)
class ProcessStats:
    """What one process holds of the arena.

    Attributes:
        pid: Its process id.
        bytes: The bytes of its blocks. A block that several processes hold counts for each.
        blocks: Its blocks: one for each large or shared array, and one for each queue.

    >>> array = pq.empty(1 << 20, "uint8")
    >>> pq.stats().processes[0].bytes >= 1 << 20
    True
    """

    __module__ = "pickling_queue"

    pid: int
    bytes: int
    blocks: int


@dataclass(frozen=True)
class QueueStats:
    """What waits in one queue.

    Attributes:
        id: The `id` of any of its handles.
        name: The name that it was created with, if any.
        creator: The id of the process that made it.
        messages: The unread messages.
        bytes: Their pickles and arrays, in bytes.
        oldest: How many seconds the oldest has waited. It is `None` if there is none, or if a
            stopped peer has the queue locked.

    >>> queue = pq.Queue()
    >>> queue.put("job")
    >>> [it.messages for it in pq.stats().queues if it.id == queue.id]
    [1]
    """

    __module__ = "pickling_queue"

    id: int
    name: str | None
    creator: int
    messages: int
    bytes: int
    oldest: float | None


@dataclass(frozen=True)
class ArenaStats:
    """What `stats` returns: the arena and its holders at about one moment.

    Attributes:
        bytes_in_use: The bytes that some process or unread message holds.
        bytes_cached: Its other bytes: tables, padding, and free pages that are kept for reuse.
        bytes_limit: The most bytes that may be in use.
        processes: The live processes, with those that hold the most first.
        queues: The queues of all those processes, with the fullest first.

    >>> figures = pq.stats()
    >>> figures.bytes_in_use <= figures.bytes_limit
    True
    """

    __module__ = "pickling_queue"

    bytes_in_use: int
    bytes_cached: int
    bytes_limit: int
    processes: tuple[ProcessStats, ...]
    queues: tuple[QueueStats, ...]


def stats() -> ArenaStats:
    """Says who holds the shared memory of this process and its peers, by process and by queue.

    Getting the figures frees what dead processes held.

    >>> queue = pq.Queue()
    >>> queue.put(bytes(1 << 20))
    >>> pq.stats().queues[0].id == queue.id
    True
    """
    (in_use, cached, limit), processes, queues = _native.stats()
    return ArenaStats(
        in_use,
        cached,
        limit,
        tuple(ProcessStats(*fields) for fields in processes),
        tuple(QueueStats(*fields) for fields in queues),
    )


def trim() -> int:
    """Gives the shared memory that nobody holds back to the kernel now, and returns its bytes.

    It also goes back by itself: a second after its last use while any queue is busy or waited on,
    and when the last queue is closed.

    Raises:
        Busy: A stopped peer kept the arena locked for a second.

    >>> import numpy as np
    >>> queue = pq.Queue()
    >>> queue.put(np.zeros(1 << 20))
    >>> queue.get().nbytes <= 8 << 20 <= pq.trim()
    True
    """
    return _native.trim()


def set_memory_limit(size: int, /) -> None:
    """Sets how many bytes of shared memory this process and its peers may hold between them.

    The limit starts as `PICKLING_QUEUE_MEMORY_LIMIT`, or else as three quarters of the memory that
    the machine and the control group allow.

    Args:
        size: The new limit. What is held already stays held.

    Raises:
        ValueError: It is less than 1.

    >>> pq.set_memory_limit(1 << 30)
    >>> pq.stats().bytes_limit
    1073741824
    """
    if operator.index(size) < 1:
        raise ValueError(f"the limit must be at least 1 byte, not {size}")
    _native.set_memory_limit(size)
