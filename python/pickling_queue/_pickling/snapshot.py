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
from typing import Any, TypeAlias

from .._adapters import MessageWriter
from .._adapters.placement import Fill, Locate, Memory, Placement
from .._errors import SharedMemoryError
from .._native import SHARED_FROM, Assigned, Block, Descriptor, Message, gather, is_copy_of
from . import descriptors
from .encoder import Encoder
from .options import EncoderOptions
from .placements import Call, Channel, OnChannel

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

    def _reduce_in_message(self, writer: MessageWriter) -> Any:
        function, arguments, *rest = writer.placement.attach(self.reduce)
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

    def in_arena(self, channel: Channel, encoder: Encoder[Message]) -> Message:
        """The message for `channel`. Raises `SharedMemoryError` if there is no room."""
        blocks = [buffer.into_arena(channel) for buffer in self.buffers]
        parts: list[Any] = [part.memory for part in self._parts]
        if not self.handles and not any(map(channel.needs_voucher_for, blocks)):
            return Message(parts, blocks)
        return encoder.encode(Call(restore, b"".join(parts), blocks, self.handles))

    def in_file(self, encoder: Encoder[Message]) -> Message:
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
            return encoder.encode(Call(_restore_from, attached, table, shared, self.handles))

    @functools.cached_property
    def whole_pickle(self) -> Copy:
        return Copy(b"".join(part.memory for part in self._parts))

    def _reduce_in_message(self, writer: MessageWriter) -> Any:
        whole, out_of_band = self.whole_pickle, writer.placement.out_of_band
        data = whole.memory if len(whole.memory) < SHARED_FROM else out_of_band(whole)
        return restore, (data, list(map(out_of_band, self.buffers)), self.handles)


class InSnapshot(Placement[Snapshot | bytes]):
    """Makes a snapshot for `channel`, or just a short pickle.

    A snapshot that `must_wait` is kept out of the arena.
    """

    shares_memory = has_one_reader = True

    def __init__(self, channel: Channel, must_wait: bool, copies: Copies | None = None) -> None:
        super().__init__()
        self._channel, self._must_wait = channel, must_wait
        self._copies: Copies = weakref.WeakValueDictionary() if copies is None else copies
        self._late: list[Handle] = []
        if must_wait:
            # CPython gives a long pickle in pieces, which jobs that wait can have in common.
            self.most_native_bytes = SHARED_FROM - 1

    def finish(self, parts: list[Any]) -> Snapshot | bytes:
        if len(parts) == 1 and len(parts[0]) < SHARED_FROM and not (self._stand_ins or self._late):
            return bytes(parts[0])
        snapshot = Snapshot(list(map(self._kept, parts)), self.buffers.copy(), self._late.copy())
        self.clear()
        return snapshot

    def from_parts(self, pickled: bytes, sources: list[tuple[Any, int, int]]) -> Snapshot | bytes:
        """Takes a whole pickle, and the owner, address and size of each out-of-band buffer."""
        if not sources:
            return self.finish([pickled])
        return Snapshot([self._kept(pickled)], [self._copy_at(*it) for it in sources], [])

    def _copy_at(self, owner: object, address: int, size: int) -> Copy:
        return self.copy_of(owner, size, lambda it: gather(it, address, size), lambda: address)

    def clear(self) -> None:
        super().clear()
        self._late.clear()

    def _kept(self, part: Any) -> Copy:
        """The pickler hands over a long buffer of the caller's as it is, so that is copied."""
        data = bytes(part.raw() if type(part) is pickle.PickleBuffer else part)
        if not self._must_wait or len(data) < SHARED_FROM:
            return Copy(data)
        # Jobs that take one large list have most pieces of their pickles in common.
        return self._copies.setdefault(data, Copy(data))

    def handle(self, block: Block) -> object:
        return self.out_of_band(Copy(block))

    def attach(self, reduce: Callable[[], Any]) -> Any:
        self._late.append(Handle(reduce))
        return _handle_at, (len(self._late) - 1,)

    def copy(self, source: object, size: int, fill: Fill, locate: Locate = None) -> object:
        if size < SHARED_FROM:
            return super().copy(source, size, fill)
        return self.out_of_band(self.copy_of(source, size, fill, locate))

    def copy_of(self, source: object, size: int, fill: Fill, locate: Locate) -> Copy:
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
            return bytearray(size) if self._must_wait else self._channel.allocate(size, None)
        except SharedMemoryError:
            return bytearray(size)


class SnapshotEncoder(Encoder[Snapshot | bytes]):
    """With this, the native codec takes large arrays too, and leaves only their copying to us."""

    _placement: InSnapshot

    def encode(self, obj: object, deadline: float | None = None) -> Snapshot | bytes:
        if (made := self.native.encode_apart(obj)) is None:
            return self.encode_declined(obj, deadline)
        return self._placement.from_parts(*made)


def around_the_arena(obj: object, channel: Channel, options: EncoderOptions) -> Message:
    """A message for `channel` whose memory is in an anonymous file."""
    taken = Encoder(options, lambda: InSnapshot(channel, must_wait=True)).encode(obj)
    return Snapshot.of(taken).in_file(Encoder(options, lambda: OnChannel(channel)))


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
