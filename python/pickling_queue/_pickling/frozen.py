"""An object that is pickled once, for any number of processes that are started later."""

from __future__ import annotations

import functools
from multiprocessing import reduction
from typing import Any

from .._adapters import MessageWriter
from .._adapters.placement import Memory, Placement
from .._native import Block, Descriptor
from .._private import stdlib
from .encoder import Encoder
from .options import EncoderOptions
from .placements import Call, Channel, OnChannel
from .snapshot import Copy, Handle, InSnapshot, Snapshot, restore

#: From this size, processes share a copy until they write to it. That takes a mapping, of which a
#: process may have about 65,000.
_COPY_ON_WRITE_FROM = 4 << 20


class Frozen:
    """Among a process's arguments, it arrives as a function that returns the object."""

    def __init__(self, obj: object, channel: Channel, options: EncoderOptions) -> None:
        encoder = Encoder(options, lambda: InSnapshot(channel, must_wait=False))
        # A standard lock is sent by name, and the name goes when the lock does.
        self._original = obj
        with stdlib.spawning(_DescriptorKeeper()):
            taken = Snapshot.of(encoder.encode(obj))
        self._data, self._buffers = taken.whole_pickle.memory, taken.buffers
        self._handles = taken.handles

    def _reduce_in_message(self, writer: MessageWriter) -> Any:
        buffers = [_private(copy, writer.placement) for copy in self._buffers]
        return functools.partial, (restore, self._data, buffers, self._handles)


def _private(copy: Copy, placement: Placement[Any]) -> object:
    """Stands in the pickle for a buffer that the process may write to."""
    source: Any = copy.memory
    if copy.is_shared():
        return placement.handle(source)
    if len(source) >= _COPY_ON_WRITE_FROM and isinstance(placement, OnChannel):
        return Call(Block.private_view, placement.handle(copy.into_arena(placement.channel)))

    def fill(memory: Memory) -> None:
        memoryview(memory)[:] = source

    return placement.copy(copy, len(source), fill)


class _DescriptorKeeper:
    """Passes for a process that is being started, and keeps its descriptors for the real ones."""

    def duplicate_for_child(self, fd: int) -> Descriptor:
        return Descriptor.copy(fd)

    @staticmethod
    def DupFd(kept: Descriptor) -> Handle:
        return Handle(lambda: (_itself, (reduction.DupFd(kept.fileno()),)))


def _itself(handle: object) -> object:
    return handle
