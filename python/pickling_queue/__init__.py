"""Move jobs and tensors between processes.

A drop-in for `multiprocessing`'s queues, pools and PyTorch's DataLoader workers:

    loader = DataLoader(dataset, num_workers=4, multiprocessing_context=pq.get_context())

Arrays and tensors pass through one reused arena of shared memory. Any process may be killed at any
moment: the others carry on, and its memory comes back.
"""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from . import _native
from . import _stored as _stored  # Importing it lets old pickles load.
from ._contexts.context import Context, get_context
from ._digests.canonical import dumps
from ._digests.fingerprint import fingerprint
from ._errors import Busy, DecodeError, FileError, SharedMemoryError, ShutDown, WorkerDied
from ._files import load, metadata_in, names_in, save
from ._files.unknown import Unknown
from ._loader.caching import cached
from ._loader.install import install
from ._loader.report import CacheStats, Incident, LoaderReport
from ._memory.shared_list import SharedList
from ._memory.sharing import empty, share
from ._memory.stats import ArenaStats, ProcessStats, QueueStats, set_memory_limit, stats, trim
from ._pool.executor import Executor
from ._pool.future import Future
from ._pool.register import register_joblib
from ._queues.base import Stats
from ._queues.broadcast import Broadcast, Subscriber
from ._queues.event import Event
from ._queues.queue import JoinableQueue, Queue
from ._queues.simple import SimpleQueue
from ._service.batching import batched
from ._service.service import Service
from ._service.stream import Stream

# `DataLoader` is left out, since `import *` would then import torch.
__all__ = [
    "ArenaStats",
    "Broadcast",
    "Busy",
    "CacheStats",
    "Context",
    "DecodeError",
    "Event",
    "Executor",
    "FileError",
    "Future",
    "Incident",
    "JoinableQueue",
    "LoaderReport",
    "ProcessStats",
    "Queue",
    "QueueStats",
    "Service",
    "SharedList",
    "SharedMemoryError",
    "ShutDown",
    "SimpleQueue",
    "Stats",
    "Stream",
    "Subscriber",
    "Unknown",
    "WorkerDied",
    "batched",
    "cached",
    "dumps",
    "empty",
    "fingerprint",
    "get_context",
    "install",
    "load",
    "metadata_in",
    "names_in",
    "register_joblib",
    "save",
    "set_memory_limit",
    "share",
    "stats",
    "trim",
]

__version__: str = _native.VERSION
#: False in the portable package, whose classes are faces on the standard ones.
IS_NATIVE: bool = True

if _TYPE_CHECKING:
    from ._loader.loader import DataLoader as DataLoader
else:

    def __getattr__(name: str) -> object:
        if name != "DataLoader":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from ._loader.needs_torch import check_for_torch

        check_for_torch()
        from ._loader import adoption
        from ._loader.loader import DataLoader

        adoption.watch_for_copies()
        return globals().setdefault(name, DataLoader)
