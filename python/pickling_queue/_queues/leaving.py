"""Telling a Rust receiver whether this process has ended as planned, or died with its queues.

Python does not drop all that it holds at exit, and a `Process` drops nothing. So the queues leave
the count of senders in a finaliser, and the native module counts them again if the exit status is a
failure. A `Process` needs more: a forked one ends through `os._exit`, which runs no hook, and any
drops the local variables of a `run` that has raised. So its status is asked for at those moments.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable
from multiprocessing import current_process, parent_process, util
from typing import Any

from .. import _native
from .._private import stdlib

#: After the program's own finalisers, which may still put.
_LAST = -1000

#: The queues, by their ids.
_open: dict[int, weakref.ref[Any]] = {}
#: Gives the exit status of this `Process`, or `None` while it has none.
_status: Callable[[], int | None] | None = None


def leave_at_exit(queue: Any) -> None:
    global _status
    _status = _status or stdlib.watch_exit_status()
    _open[id(queue)] = weakref.ref(queue, functools.partial(_on_drop, id(queue), queue._channel))


def _on_drop(key: int, channel: _native.Queue, _: object) -> None:
    if _status and _status():
        channel.leave_senders(True)
    _open.pop(key, None)


def _has_failed() -> bool:
    if parent_process() is None:
        # Ctrl-C ends a program with no exit status. An error at a prompt is in `last_value` too.
        return hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    # Before Python 3.12.4, finalisers run while the exception is still on its way.
    if (error := sys.exception()) is not None:
        return not isinstance(error, SystemExit) or error.code not in (None, 0)
    return bool(_status and _status())


def _at_exit() -> None:
    has_failed = _has_failed()
    # Another thread may be making a queue, so the dict itself is not iterated over.
    for reference in _open.copy().values():
        if (queue := reference()) is not None:
            queue._channel.leave_senders(has_failed)


def _in_forked_child(_: object) -> None:
    global _status
    _status, process = stdlib.watch_exit_status(), current_process()
    _, args, kwargs = stdlib.target_of(process)
    for given in (*args, *kwargs.values(), *vars(process).values()):
        if (reference := _open.get(id(given))) and (queue := reference()) is not None:
            queue._channel.join_senders()
    util.Finalize(None, _at_exit, exitpriority=_LAST)  # A new `Process` forgets the finalisers.


util.Finalize(None, _at_exit, exitpriority=_LAST)
util.register_after_fork(_at_exit, _in_forked_child)
