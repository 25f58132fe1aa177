"""Objects that are pickled now, and sent later.

A message holds room in the arena and open descriptors, so thousands cannot wait as messages. A
*snapshot* can. It has a pickle, a *copy* of each large array, and the objects that stand for
descriptors, which are reduced only when it is sent. Snapshots share the copies that are equal.

A snapshot can also be sent in an anonymous file, when the arena is at its limit.
"""

from __future__ import annotations

import functools
import mmap
import operator
import pickle
import threading
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from multiprocessing import reduction
from typing import TYPE_CHECKING, Any, TypeAlias

from .._adapters import Locate, Memory
from .._errors import SharedMemoryError
from .._native import SHARED_FROM, Assigned, Block, Channel, Descriptor, is_copy_of
from . import descriptors
from .encoder import Call, Encoder
from .reducers import Reducers

if TYPE_CHECKING:
    from .._native import _Outgoing

#: The copies that some snapshot still has, by where they came from.
Copies: TypeAlias = "weakref.WeakValueDictionary[Hashable, Copy]"

_restoring = threading.local()


class Copy:
    """Bytes that never change. Or else a shared block, which stands for itself."""

    __slots__ = "__weakref__", "memory"

    def __init__(self, memory: Memory | bytes) -> None:
        self.memory = memory

    def is_shared(self) -> bool:
        return type(self.memory) is Block and self.memory.is_shared

    def into_arena(self, channel: Channel) -> Block:
        if not isinstance(memory := self.memory, Block):
            block = channel.allocate(len(memory), None)
            memoryview(block)[:] = memory
            self.memory = memory = block
        return memory


@dataclass
class Handle:
    """Arrives as a socket, a queue or the like. Its descriptors are duplicated as it is sent."""

    reduce: Callable[[], Any]

    def _reduce_in_message(self, encoder: Encoder) -> Any:
        function, arguments, *rest = encoder.attaching(self.reduce)
        # The pickler would check `copyreg.__newobj__`'s class against this object's.
        return operator.call, (function, *arguments), *rest


class Snapshot:
    """Within another snapshot, it arrives as an object that shares nothing with the rest."""

    def __init__(self, parts: list[Copy], buffers: list[Copy], handles: list[Handle]) -> None:
        #: The pieces of the pickle.
        self._parts = parts
        self.buffers, self.handles = buffers, handles

    @classmethod
    def of(cls, taken: Snapshot | bytes) -> Snapshot:
        return cls([Copy(taken)], [], []) if isinstance(taken, bytes) else taken

    def in_arena(self, channel: Channel, new_encoder: Callable[[], Encoder]) -> _Outgoing:
        """Its message. Raises `SharedMemoryError` if there is no room."""
        blocks = [buffer.into_arena(channel) for buffer in self.buffers]
        parts: list[Any] = [part.memory for part in self._parts]
        if not self.handles and not any(map(channel.needs_voucher_for, blocks)):
            return parts, blocks, []
        encoder = new_encoder()
        buffers = [encoder.handle(block) for block in blocks]
        return encoder.encode(Call(restore, b"".join(parts), buffers, self.handles), None)

    def in_file(self, encoder: Encoder) -> _Outgoing:
        """A message that takes no room in the arena."""
        with open(Descriptor.anonymous_file().detach(), "wb") as file:

            def write(*pieces: Any) -> slice:
                start = file.tell()
                file.writelines(pieces)
                return slice(start, file.tell())

            shared: list[Any] = [it.memory for it in self.buffers if it.is_shared()]
            places: list[slice | None] = [write(*(part.memory for part in self._parts))]
            places += [None if it.is_shared() else write(it.memory) for it in self.buffers]
            # With thousands of arrays, even this list would need a block.
            table = write(pickle.dumps(places))
            file.flush()
            attached = Handle(lambda: (_open, (reduction.DupFd(file.fileno()),)))
            arguments = attached, table, list(map(encoder.handle, shared)), self.handles
            return encoder.encode(Call(_restore_from, *arguments), None)

    @functools.cached_property
    def whole_pickle(self) -> Copy:
        return Copy(b"".join(part.memory for part in self._parts))

    def _reduce_in_message(self, encoder: SnapshotEncoder) -> Any:
        whole = self.whole_pickle
        data = whole.memory if len(whole.memory) < SHARED_FROM else encoder.stand_in(whole)
        return restore, (data, list(map(encoder.stand_in, self.buffers)), self.handles)


class SnapshotEncoder(Encoder):
    """Takes snapshots that will be sent on `channel`."""

    def __init__(self, channel: Channel, reducers: Reducers, copies: Copies | None = None) -> None:
        super().__init__(channel, reducers)
        self._allocate = channel.allocate
        self._copies: Copies = weakref.WeakValueDictionary() if copies is None else copies
        self._late: list[Handle] = []
        self._must_wait = False

    def take(self, obj: object, must_wait: bool) -> Snapshot | bytes:
        """A snapshot, or just a short pickle. One that `must_wait` is kept out of the arena."""
        self._must_wait = must_wait
        message: Any = self.encode(obj, None)
        if type(message) is bytes:
            return message
        parts, buffers, _ = message
        handles, self._late = self._late, []
        return Snapshot(list(map(self._kept, parts)), buffers, handles)

    def _kept(self, part: Any) -> Copy:
        """The pickler hands over a long buffer of the caller's as it is, so that is copied."""
        data = bytes(part.raw() if type(part) is pickle.PickleBuffer else part)
        if not self._must_wait or len(data) < SHARED_FROM:
            return Copy(data)
        # Jobs that take one large list have most pieces of their pickles in common.
        return self._copies.setdefault(data, Copy(data))

    def stand_in(self, copy: Copy) -> pickle.PickleBuffer:
        """Stands in the pickle for a writable buffer with the bytes of `copy`."""
        buffer = pickle.PickleBuffer(bytearray(1))
        self._handles[id(buffer)], self._is_plain = (buffer, copy), False  # type: ignore[assignment]
        return buffer

    def handle(self, block: Block) -> object:
        return self.stand_in(Copy(block))

    def attaching(self, reduce: Callable[[], Any]) -> Any:
        self._late.append(Handle(reduce))
        self._is_plain = False
        return _handle_at, (len(self._late) - 1,)

    def snapshot(
        self, source: object, size: int, fill: Callable[[Memory], None], locate: Locate = None
    ) -> object:
        if size < SHARED_FROM:
            return super().snapshot(source, size, fill)
        return self.stand_in(self.copy_of(source, size, fill, locate))

    def copy_of(
        self, source: object, size: int, fill: Callable[[Memory], None], locate: Locate
    ) -> Copy:
        """The last copy from the same place if it is still equal, and else a new one."""
        place = (locate() if locate else id(source)), size
        known: Any = self._copies.get(place)
        if known is not None and locate and is_copy_of(known.memory, place[0]):
            return known  # type: ignore[no-any-return]
        if known is None or locate:
            fill(memory := self._new_memory(size))
        else:
            fill(memory := bytearray(size))
            if memory == known.memory:
                return known  # type: ignore[no-any-return]
        self._copies[place] = copy = Copy(memory)
        return copy

    def _new_memory(self, size: int) -> Memory:
        try:
            return bytearray(size) if self._must_wait else self._allocate(size, None)
        except SharedMemoryError:
            return bytearray(size)


def around_the_arena(obj: object, encoder: Encoder) -> _Outgoing:
    """The message that `encoder` would make of `obj`, but in an anonymous file."""
    assert encoder.channel is not None
    taker = SnapshotEncoder(encoder.channel, encoder.reducers)
    taker.sends_main, taker.acts_as_joblib = encoder.sends_main, encoder.acts_as_joblib
    taker.is_job, taker.shares_devices = encoder.is_job, encoder.shares_devices
    return Snapshot.of(taker.take(obj, must_wait=True)).in_file(encoder)


def restore(data: Any, buffers: list[Any], handles: list[object]) -> Any:
    with Assigned(_restoring, "handles", handles):
        return pickle.loads(data, buffers=buffers)


def _handle_at(index: int) -> object:
    return _restoring.handles[index]


def _open(handle: descriptors.Handle) -> mmap.mmap:
    # The file's position is shared with other tries of the same job, so it is mapped.
    with open(handle.detach(), "rb") as file:
        return mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)


def _restore_from(file: mmap.mmap, table: slice, shared: list[Any], handles: list[object]) -> Any:
    with file, memoryview(file) as whole:
        blocks, places = iter(shared), pickle.loads(file[table])
        data, *buffers = [next(blocks) if it is None else bytearray(whole[it]) for it in places]
    return restore(data, buffers, handles)
