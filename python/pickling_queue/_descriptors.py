"""Descriptors that travel with a message, and so outlive its sender."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing import context
from typing import Any, Protocol

from ._native import MAX_DESCRIPTORS, Descriptor

_reading = threading.local()


class Handle(Protocol):
    """What `multiprocessing.reduction.DupFd` returns."""

    def detach(self) -> int: ...


class _Attached:
    def __init__(self, index: int) -> None:
        self.index = index

    def detach(self) -> int:
        return take(self.index).detach()


class _Sender:
    """Passes for a process that is being started, which is whom `DupFd` asks."""

    def __init__(self, attached: list[Descriptor], limit: int) -> None:
        self._attached, self._limit = attached, limit

    def duplicate_for_child(self, fd: int) -> Handle:
        if len(self._attached) < self._limit:
            self._attached.append(Descriptor.copy(fd))
            return _Attached(len(self._attached) - 1)
        # The standard way, in which the receiver fetches it from a thread of the sender.
        from multiprocessing import resource_sharer

        return resource_sharer.DupFd(fd)

    @staticmethod
    def DupFd(handle: Handle) -> Handle:
        return handle


def attaching(reduce: Callable[[], Any], attached: list[Descriptor], has_room: bool) -> Any:
    """Calls `reduce`, and adds to `attached` the descriptors that it gives to `DupFd`."""
    if context.get_spawning_popen() is not None:
        return reduce()
    sender: Any = _Sender(attached, MAX_DESCRIPTORS if has_room else 0)
    context.set_spawning_popen(sender)
    try:
        return reduce()
    finally:
        context.set_spawning_popen(None)


@contextmanager
def reading(attached: list[Descriptor]) -> Iterator[None]:
    """Lets `take` find the descriptors of a message while it is decoded."""
    outer, _reading.attached = getattr(_reading, "attached", []), attached
    try:
        yield
    finally:
        _reading.attached = outer
        attached.clear()


def take(index: int) -> Descriptor:
    attached: list[Descriptor] = getattr(_reading, "attached", [])
    if not 0 <= index < len(attached):
        raise ValueError(f"the message has no descriptor {index}")
    return attached[index]


def claim(handles: list[Handle]) -> list[Descriptor]:
    """Owns what `handles` stand for. Programs that this process starts do not inherit them."""
    descriptors = [Descriptor.adopt(handle.detach()) for handle in handles]
    for descriptor in descriptors:
        os.set_inheritable(descriptor.fileno(), False)
    return descriptors
