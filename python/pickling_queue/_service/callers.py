"""Telling callers apart, to see when one waits for a worker that its own stream holds."""

from __future__ import annotations

import contextlib
import contextvars
import sys
import threading
import weakref
from typing import Any

#: A thread's id, and a token for that thread in this context. A copy of a context inherits it.
_mark = contextvars.ContextVar[tuple[int, object]]("pq caller", default=(0, None))


def this_caller() -> object:
    """The running task, or else this thread in its context.

    A web framework's thread serves many requests, each in a context of its own.
    """
    # The reference is weak, since a cancelled task keeps its frames, and so any stream in those.
    with contextlib.suppress(KeyError, AttributeError, RuntimeError):
        if (task := sys.modules["asyncio"].current_task()) is not None:
            return weakref.ref(task)
    if _mark.get()[0] != threading.get_ident():
        _mark.set((threading.get_ident(), object()))
    return _mark.get()


def has_ended(caller: Any) -> bool:
    """Whether it is a task that is done."""
    return isinstance(caller, weakref.ref) and ((task := caller()) is None or task.done())
