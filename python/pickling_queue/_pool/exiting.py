"""What becomes of executors that still run when the program ends."""

from __future__ import annotations

import contextlib
import os
import sys
import weakref
from multiprocessing import util
from typing import Any

from .._private import stdlib
from .._workers.dispatcher import Dispatcher
from .future import release_forgotten_locks

#: By their ids. Unlike a weak set, it can be listed while another thread adds to it.
_running: weakref.WeakValueDictionary[int, Dispatcher] = weakref.WeakValueDictionary()
_exit_hook: list[Any] = []
is_exiting = False
TOO_LATE = "cannot schedule new futures after interpreter shutdown"


def finish_at_exit(dispatcher: Dispatcher) -> None:
    """Raises if the program began to end while `dispatcher` started. The caller must stop it."""
    _running[id(dispatcher)] = dispatcher
    # A child of `multiprocessing` waits for its own children before it runs the other hook.
    if not _exit_hook or not _exit_hook[0].still_active():
        _exit_hook[:] = [util.Finalize(None, _at_exit, exitpriority=20)]
    if is_exiting or util.is_exiting():
        raise RuntimeError(TOO_LATE)


def _at_exit() -> None:
    """Jobs are finished before the program ends, as by the standard executor, but for Ctrl-C."""
    release_forgotten_locks()
    alive = filter(None, (reference() for reference in _running.valuerefs()))
    drivers = [driver for driver in alive if driver.pid == os.getpid()]
    for driver in drivers:
        if (
            isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
            and not _is_interactive()
        ):
            driver.stop()
        else:
            driver.close()
    try:
        for driver in drivers:
            driver.join()
    except BaseException:
        for driver in drivers:
            driver.stop()
        raise


def _is_interactive() -> bool:
    """There, the last exception need not be what ends the program."""
    return hasattr(sys, "ps1")


def _at_interpreter_exit() -> None:
    global is_exiting
    is_exiting = True
    _at_exit()


def _after_fork() -> None:
    global is_exiting
    is_exiting = False


os.register_at_fork(after_in_child=_after_fork)
# This runs before threads are joined, while workers can still be replaced.
with contextlib.suppress(RuntimeError):
    stdlib.before_joining_threads(_at_interpreter_exit)
