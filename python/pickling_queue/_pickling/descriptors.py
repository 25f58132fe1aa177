"""Descriptors that travel with a message, and so outlive its sender."""

import os
import threading
from collections.abc import Callable
from multiprocessing import context
from typing import Any, Protocol

from .._native import MAX_DESCRIPTORS, Assigned, Descriptor, Voucher
from .._private import stdlib

_reading = threading.local()


class Handle(Protocol):
    """What `multiprocessing.reduction.DupFd` returns."""

    def detach(self) -> int: ...


class _Attached:
    def __init__(self, index: int) -> None:
        self.index = index

    def detach(self) -> int:
        return take(self.index).detach()


class Attacher:
    """Passes for a process that is being started, which is whom `DupFd` asks."""

    def __init__(self, attached: list[Descriptor], has_room: bool) -> None:
        self._attached, self._limit = attached, MAX_DESCRIPTORS if has_room else 0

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


def attaching(reduce: Callable[[], Any], attacher: Attacher) -> Any:
    """Calls `reduce`, and has `attacher` take the descriptors that it gives to `DupFd`."""
    if context.get_spawning_popen() is not None:
        return reduce()
    with stdlib.spawning(attacher):
        return reduce()


def reading(attached: list[Descriptor]) -> Assigned:
    """Lets `take` find the descriptors of a message while it is decoded."""
    return Assigned(_reading, "attached", attached)


def take(index: int) -> Descriptor:
    attached: list[Descriptor] = getattr(_reading, "attached", None) or []
    if not 0 <= index < len(attached):
        raise ValueError(f"the message has no descriptor {index}")
    return attached[index]


def claim(handles: list[Handle]) -> list[Descriptor]:
    """Owns what `handles` stand for. Programs that this process starts do not inherit them."""
    descriptors = [Descriptor.adopt(handle.detach()) for handle in handles]
    for descriptor in descriptors:
        os.set_inheritable(descriptor.fileno(), False)
    return descriptors


def claim_voucher(handle: Handle) -> Voucher:
    return Voucher.attach(*claim([handle]))
