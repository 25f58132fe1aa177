"""Where the memory and the descriptors go that a pickle refers to."""

from __future__ import annotations

import pickle
import sys
from collections.abc import Callable
from typing import Any, Generic, TypeAlias, TypeVar

from .._native import Block, Broadcast, Queue

M = TypeVar("M")

#: Writable bytes, in the arena or outside it.
Memory: TypeAlias = Block | bytearray
#: Copies an object's bytes into memory of their size.
Fill: TypeAlias = Callable[[Memory], None]
#: For an object whose bytes are copied just as they lie, a function that gives their address.
Locate: TypeAlias = Callable[[], int] | None


class Placement(Generic[M]):
    """Gathers what one pickle at a time refers to, and makes an `M` of both.

    This base leaves all memory in the pickle, and refuses descriptors.
    """

    #: Whether the receiver is a running process, to which memory that is shared stays shared.
    shares_memory = False
    #: Whether exactly one process will read the message, and so can be given a handle to own.
    has_one_reader = False
    #: Whether a Rust program may read it, which needs the names of fields.
    may_reach_rust = False
    #: Whether the copy takes the place of an object that the program has not asked to have pickled.
    replaces_original = False
    #: Where the native codec may put large memory by itself. It then makes the `Message` too.
    channel: Queue | Broadcast | None = None
    #: Where that codec notes the loans that it takes, if it may take any.
    loans: list[Block] | None = None
    #: The native codec declines a longer pickle.
    most_native_bytes = sys.maxsize
    #: For waiting to allocate, as the native module takes it.
    deadline: float | None = None

    def __init__(self) -> None:
        #: What the pickle's out-of-band buffers stand for, in order.
        self.buffers: list[Any] = []
        self._stand_ins: dict[int, tuple[pickle.PickleBuffer, object]] = {}

    def copy(self, source: object, size: int, fill: Fill, locate: Locate = None) -> object:
        """Stands in the pickle for `size` writable bytes, into which `fill` copies `source`."""
        fill(data := bytearray(size))
        return data

    def handle(self, block: Block) -> object:
        """Stands in the pickle for `block` itself."""
        raise pickle.PicklingError("shared memory cannot be stored")

    def take_loan(self, address: int, most_bytes: int) -> Block | None:
        """The block at `address`, if it may be handed on rather than copied."""
        return None

    def attach(self, reduce: Callable[[], Any]) -> Any:
        """Calls `reduce`, and sends the descriptors that it gives to `DupFd` with the message."""
        raise pickle.PicklingError("a socket, a connection or a queue cannot be stored")

    def finish(self, parts: list[Any]) -> M:
        """Takes the pickle's pieces, which it may not keep in that list, and ends up cleared."""
        raise NotImplementedError

    def clear(self) -> None:
        """Lets go of all that it has gathered."""
        self.buffers.clear()
        self._stand_ins.clear()

    def out_of_band(self, item: object) -> pickle.PickleBuffer:
        """Stands in the pickle for a writable buffer, and adds `item` to `buffers` in its place."""
        buffer = pickle.PickleBuffer(bytearray())
        self._stand_ins[id(buffer)] = buffer, item
        return buffer

    def is_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        """The pickler asks this of each buffer. Anyone else's stays in the pickle, so that its type
        does not depend on its size."""
        if id(buffer) not in self._stand_ins:
            return True
        self.buffers.append(self._stand_ins[id(buffer)][1])
        return False
