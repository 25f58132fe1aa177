"""Move jobs and tensors between processes.

A drop-in for `multiprocessing`'s queues, pools and PyTorch's DataLoader workers:

    loader = DataLoader(dataset, num_workers=4, multiprocessing_context=pq.get_context())

Arrays and tensors pass through one reused arena of shared memory. Any process may be killed at any
moment: the others carry on, and its memory comes back.
"""

import operator as _operator

from . import _native
from ._context import Context, get_context, install
from ._errors import Busy, DecodeError, FileError, SharedMemoryError, ShutDown
from ._files import load, save
from ._fingerprint import dumps, fingerprint
from ._list import SharedList
from ._queue import JoinableQueue, Queue, SimpleQueue
from ._sharing import empty, share
from ._unknown import Unknown

__all__ = [
    "Busy",
    "Context",
    "DecodeError",
    "FileError",
    "JoinableQueue",
    "Queue",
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
]

__version__: str = _native.VERSION


def set_memory_limit(size: int, /) -> None:
    """Sets how many bytes of shared memory this process and its peers may hold between them.

    The limit starts as `PICKLING_QUEUE_MEMORY_LIMIT`, or else as three quarters of the memory that
    the machine and the control group allow.
    """
    if _operator.index(size) < 1:
        raise ValueError(f"the limit must be at least 1 byte, not {size}")
    _native.set_memory_limit(size)
