"""Telling a Rust receiver whether this process has ended as planned, or died with its queues.

Python does not drop all that it holds at exit, and a `Process` drops nothing.
"""

from __future__ import annotations

import sys
import weakref
from multiprocessing import parent_process, util
from typing import Any

#: After the program's own finalisers, which may still put.
_LAST = -1000

_open: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def leave_at_exit(queue: object) -> None:
    _open[id(queue)] = queue


def _leave_all() -> None:
    # An error at a prompt is left in `last_value` too.
    is_uncaught = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    has_failed = is_uncaught and parent_process() is None
    # Another thread may be making a queue, so the dict itself is not iterated over.
    for reference in _open.valuerefs():
        if (queue := reference()) is not None:
            queue._channel.leave_senders(has_failed)


def _at_exit(_: object = None) -> None:
    util.Finalize(None, _leave_all, exitpriority=_LAST)


_at_exit()
util.register_after_fork(_leave_all, _at_exit)  # A new `Process` forgets the finalisers.
