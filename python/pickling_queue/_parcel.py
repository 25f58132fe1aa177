"""Passing objects to a process that is being started, as a message on a queue of their own.

Left to `ForkingPickler`, a shared array would be copied, and a lambda would be an error.
"""

from __future__ import annotations

from collections.abc import Callable
from multiprocessing import context, reduction
from typing import Any, TypeAlias

from . import _descriptors
from ._codec import Call, Encoder, Memory, decode
from ._native import Block, Channel
from ._reducers import Reducers

#: Snapshots by the identity of their source, which is kept so that no other takes its place.
Snapshots: TypeAlias = dict[int, tuple[object, Block]]

# Each such array takes a mapping, of which a process may have about 65,000.
_COPY_ON_WRITE_FROM = 4 << 20


def reduce(
    obj: object, reducers: Reducers | None = None, snapshots: Snapshots | None = None
) -> Any:
    """Reduces `obj` for the process that is being started.

    Processes that are given the same `snapshots` read one copy of each large array between them.
    """
    context.assert_spawning(obj)
    channel = Channel()
    channel.put(_Packer(channel, reducers or Reducers(), snapshots).encode(obj, None), None)
    channel.close(send=True, receive=False)
    # Its descriptors must stay open until the process has them.
    vars(context.get_spawning_popen()).setdefault("_parcels", []).append(channel)
    return unpack, ([reduction.DupFd(fd) for fd in channel.lend()],)


def release(popen: object) -> None:
    """Lets go of the parcels of a process that has started."""
    vars(popen).pop("_parcels", None)


def unpack(handles: list[_descriptors.Handle]) -> Any:
    channel = Channel.attach(_descriptors.claim(handles))
    # Importing the main module again may have made an arena that the parent does not have.
    channel.adopt_arena()
    channel.get(taken := list[Any](), 1, None)
    return decode(taken[0])


class _Packer(Encoder):
    def __init__(self, channel: Channel, reducers: Reducers, snapshots: Snapshots | None) -> None:
        super().__init__(channel, reducers)
        self._allocate, self._snapshots = channel.allocate, snapshots

    def snapshot(self, source: object, size: int, fill: Callable[[Memory], None]) -> object:
        if self._snapshots is None or size < _COPY_ON_WRITE_FROM:
            return super().snapshot(source, size, fill)
        if id(source) not in self._snapshots:
            fill(block := self._allocate(size, None))
            self._snapshots[id(source)] = source, block
        return Call(Block.private_view, self.handle(self._snapshots[id(source)][1]))
