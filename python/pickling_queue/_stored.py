"""Where stored pickles find what has moved since they were written.

A pickle names a class or function by its module. Each module that is gone is an alias of this one,
which has all that those held. To move something that a user's value may hold, add it here, and to
`_digests/renames.py`.
"""

# ruff: noqa: F401

import sys

from ._contexts.context import Context, ForkContext, ForkServerContext, SpawnContext, get_context
from ._digests.canonical import dumps
from ._digests.fingerprint import described, fingerprint
from ._files.unknown import Unknown, _blank, _restore
from ._loader.install import install
from ._memory.shared_list import SharedList
from ._memory.sharing import empty, share
from ._memory.stats import set_memory_limit, stats, trim
from ._pickling.reducers import Reducers
from ._processes.process import ForkProcess, ForkServerProcess, Process, SpawnProcess
from ._queues.base import BaseQueue, Stats
from ._queues.event import Event
from ._queues.queue import JoinableQueue, Queue
from ._queues.simple import SimpleQueue

_GONE = "_context _event _fingerprint _list _process _queue _reducers _sharing _stats _unknown"

sys.modules.update({f"{__package__}.{name}": sys.modules[__name__] for name in _GONE.split()})
