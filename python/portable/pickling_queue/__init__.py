"""The portable pickling-queue, for where the native one does not run.

Its context, queues, executor and loader are faces on the standard classes. All else raises
`NotImplementedError` where it is called. docs/install.md has the table of what works.
"""

import importlib.metadata as _metadata
from typing import TYPE_CHECKING as _TYPE_CHECKING

from . import _unavailable
from ._batching import batched
from ._context import Context, get_context, install, register_joblib
from ._errors import Busy, DecodeError, FileError, SharedMemoryError, ShutDown, WorkerDied
from ._executor import Executor, Future
from ._queues import Event, JoinableQueue, Queue, SimpleQueue

_FUNCTIONS = "cached dumps empty fingerprint load metadata_in names_in save set_memory_limit share"
_FUNCTIONS += " stats trim"
_CLASSES = "ArenaStats CacheStats Incident LoaderReport ProcessStats QueueStats Service SharedList"
_CLASSES += " Stats Stream Subscriber Unknown"

_ABSENT: dict[str, object] = {name: _unavailable.function(name) for name in _FUNCTIONS.split()}
_ABSENT |= {name: _unavailable.kind(name) for name in _CLASSES.split()}
_ABSENT["Broadcast"] = _unavailable.kind("Broadcast", "create", "open")
globals().update(_ABSENT)

# `DataLoader` is left out, since `import *` would then import torch.
__all__ = [
    "Busy",
    "Context",
    "DecodeError",
    "Event",
    "Executor",
    "FileError",
    "Future",
    "JoinableQueue",
    "Queue",
    "SharedMemoryError",
    "ShutDown",
    "SimpleQueue",
    "WorkerDied",
    "batched",
    "get_context",
    "install",
    "register_joblib",
]
__all__ += _ABSENT

#: True in the native package.
IS_NATIVE: bool = False

if _TYPE_CHECKING:
    from ._loader import DataLoader as DataLoader
else:

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return _metadata.version("pickling-queue")
        if name != "DataLoader":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from ._needs_torch import check_for_torch

        check_for_torch()
        from ._loader import DataLoader

        return DataLoader
