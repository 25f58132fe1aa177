"""Move jobs and tensors between processes.

A drop-in for `multiprocessing`'s queues, pools and PyTorch's DataLoader workers:

    loader = DataLoader(dataset, num_workers=4, multiprocessing_context=pq.get_context())

Arrays and tensors pass through one reused arena of shared memory. Any process may be killed at any
moment: the others carry on, and its memory comes back.
"""

from . import _native
from ._context import Context, get_context, install
from ._errors import Busy, DecodeError, FileError, SharedMemoryError, ShutDown
from ._files import load, save
from ._fingerprint import dumps, fingerprint
from ._list import SharedList
from ._queue import JoinableQueue, Queue, SimpleQueue
from ._sharing import empty, share
from ._stats import ArenaStats, ProcessStats, QueueStats, set_memory_limit, stats, trim
from ._unknown import Unknown

__all__ = [
    "ArenaStats",
    "Busy",
    "Context",
    "DecodeError",
    "FileError",
    "JoinableQueue",
    "ProcessStats",
    "Queue",
    "QueueStats",
    "SharedList",
    "SharedMemoryError",
    "ShutDown",
    "SimpleQueue",
    "Unknown",
    "dumps",
    "empty",
    "fingerprint",
    "get_context",
    "install",
    "load",
    "save",
    "set_memory_limit",
    "share",
    "stats",
    "trim",
]

__version__: str = _native.VERSION
