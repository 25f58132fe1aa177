"""Telling a Rust receiver whether this process has ended as planned, or died with its queues.

Python does not drop all that it holds at exit, and a `Process` drops nothing. So the queues leave
the count of senders in a finaliser, and the native module counts them again if the exit status is a
failure. A forked `Process` ends through `os._exit`, which runs no hook, so its `run` is watched.
"""

from __future__ import annotations

import sys
import weakref
from multiprocessing import current_process, parent_process, util
from typing import Any

from .._private import stdlib

#: After the program's own finalisers, which may still put.
_LAST = -1000

_open: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def leave_at_exit(queue: object) -> None:
    _open[id(queue)] = queue


def _leave_all(has_failed: bool) -> None:
    # Another thread may be making a queue, so the dict itself is not iterated over.
    for reference in _open.valuerefs():
        if (queue := reference()) is not None:
            queue._channel.leave_senders(has_failed)


def _is_failure(error: BaseException | None) -> bool:
    return error.code not in (None, 0) if isinstance(error, SystemExit) else error is not None


def _at_exit() -> None:
    if parent_process() is None:
        # Ctrl-C ends a program with no exit status. An error at a prompt is in `last_value` too.
        _leave_all(hasattr(sys, "last_value") and not hasattr(sys, "ps1"))
    else:
        # For a child that has imported us too late to be watched.
        _leave_all(_is_failure(sys.exception()))


def _in_forked_child(_: object) -> None:
    process = current_process()
    attributes, run = vars(process), process.run
    _, args, kwargs = stdlib.target_of(process)
    for given in (*args, *kwargs.values(), *attributes.values()):
        if (queue := _open.get(id(given))) is not None:
            queue._channel.join_senders()

    def watched_run() -> None:
        attributes.pop("run", None)
        try:
            run()
        except BaseException as error:
            if _is_failure(error):
                _leave_all(has_failed=True)
            # The traceback is printed, and should be the standard one.
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise

    attributes["run"] = watched_run
    util.Finalize(None, _at_exit, exitpriority=_LAST)  # A new `Process` forgets the finalisers.


util.Finalize(None, _at_exit, exitpriority=_LAST)
util.register_after_fork(_at_exit, _in_forked_child)
