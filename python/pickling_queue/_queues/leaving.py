"""Telling a Rust receiver that a process which ends as planned has not died with its queues.

Python does not drop all that it holds at exit, and a `Process` drops nothing.
"""

from __future__ import annotations

import weakref
from multiprocessing import util
from typing import Any

#: After the program's own finalisers, which may still put.
_LAST = -1000

open_queues: weakref.WeakSet[Any] = weakref.WeakSet()


def _leave_all() -> None:
    # Another thread may be making a queue, so the set itself is not iterated over.
    for reference in vars(open_queues)["data"].copy():
        if (queue := reference()) is not None:
            queue._channel.leave_senders()


def _at_exit(_: object = None) -> None:
    util.Finalize(None, _leave_all, exitpriority=_LAST)


_at_exit()
util.register_after_fork(_leave_all, _at_exit)  # A new `Process` forgets the finalisers.
