"""An event with no lock.

A loader's workers ask the standard one before every batch. One that is killed as it asks leaves
that event locked, and the main process then hangs as it shuts the others down.
"""

from __future__ import annotations

from typing import Any, Self

from .._adapters import MessageWriter
from .._native import Block, Flag
from .._pickling import handover
from .deadline import deadline_of


class Event:
    """A `multiprocessing.Event` that has no lock, so that no kill can leave it locked.

    It can be passed to a process, or put on one of our queues.

    >>> event = pq.Event()
    >>> event.wait(timeout=0)
    False
    >>> event.set()
    >>> event.wait()
    True
    """

    def __init__(self) -> None:
        block = Block.shared(4)
        memoryview(block)[:] = bytes(4)
        self._block, self._flag = block, Flag(block)

    def is_set(self) -> bool:
        """Whether it is set."""
        return self._flag.is_set()

    def set(self) -> None:
        """Sets it, and wakes all who wait for it, in any process."""
        self._flag.set()

    def clear(self) -> None:
        """Unsets it."""
        self._flag.clear()

    def wait(self, timeout: float | None = None) -> bool:
        """Waits until it is set, for at most `timeout` seconds. Returns whether it was."""
        return self._flag.wait(deadline_of(True, timeout))

    def __repr__(self) -> str:
        return f"<{type(self).__qualname__} at {id(self):#x} {'set' if self.is_set() else 'unset'}>"

    def __reduce__(self) -> Any:
        return handover.reduce(self)

    def _reduce_in_message(self, writer: MessageWriter) -> Any:
        return (self._on, (self._block,)) if writer.placement.shares_memory else NotImplemented

    @classmethod
    def _on(cls, block: Block) -> Self:
        event = cls.__new__(cls)
        event._block, event._flag = block, Flag(block)
        return event
