"""Memory that workers write batches in, and that a GPU reads without another copy.

CUDA pins the physical pages that are registered with it. If the arena gave such a page back to the
kernel, the GPU would go on reading the old one. So this memory is a file of its own, which is cut
into *slots*. The loop's process lends one to each job, and has it back once nothing refers to the
`Loan`: neither a job that a worker may be writing, nor a copy that may be reading.

A slot's tensors reach the loop's process only as `Staged`, so the loop never holds one.
"""

from __future__ import annotations

import mmap
import os
import threading
import weakref
from collections import deque
from dataclasses import dataclass
from multiprocessing import reduction
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from .._adapters import MessageWriter
from .._adapters.torch import is_plain
from .._native import SHARED_FROM, Descriptor
from .._pickling import descriptors
from .._torch import view
from .batches import mapped

if TYPE_CHECKING:
    from .cuda import SideStream

_ALIGNMENT = 256
# A slot is this much larger than the largest batch so far, so that few are outgrown.
_HEADROOM = 1.25


@dataclass(frozen=True)
class Staged:
    """Stands in a batch for a tensor that lies in the job's slot."""

    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def to(self) -> None:
        """Only by having this is it found in a batch."""


class StagedBatch(NamedTuple):
    batch: Any
    #: How large a slot would hold all of it.
    size: int


class StagingFile:
    """A staging file can be among a process's arguments."""

    def __init__(self, handle: descriptors.Handle | None = None) -> None:
        self.fd = (handle or Descriptor.anonymous_file()).detach()
        os.set_inheritable(self.fd, False)
        weakref.finalize(self, os.close, self.fd).atexit = False
        self._mappings: dict[int, mmap.mmap] = {}

    def _reduce_in_message(self, writer: MessageWriter) -> Any:
        return writer.placement.attach(lambda: (StagingFile, (reduction.DupFd(self.fd),)))

    def filler(self, offset: int, size: int) -> Filler:
        """In a worker, for a job with this slot. Its size is 0 if there was none to lend."""
        if size and offset not in self._mappings:
            # Slots only grow, and those that are smaller will not be lent again.
            self._mappings = {at: it for at, it in self._mappings.items() if len(it) >= size}
            self._mappings[offset] = mmap.mmap(self.fd, size, offset=offset)
        return Filler(memoryview(self._mappings[offset] if size else bytearray()))


class Filler:
    """Puts one batch's tensors in a slot, as far as they fit."""

    def __init__(self, memory: memoryview) -> None:
        self._memory, self._used, self._needed = memory, 0, 0
        self._address = _address_of(memory) if len(memory) else 0

    def allocate(self, size: int) -> memoryview | None:
        start = self._used
        if size < SHARED_FROM or start + size > len(self._memory):
            return None
        self._used += _aligned(size, _ALIGNMENT)
        return self._memory[start : start + size]

    def stage(self, batch: Any) -> StagedBatch:
        return StagedBatch(mapped(batch, self._stage_tensor), self._needed)

    def _stage_tensor(self, tensor: Any) -> Any:
        if not is_plain(tensor) or tensor.nbytes < SHARED_FROM:
            return tensor
        self._needed += _aligned(tensor.nbytes, _ALIGNMENT)
        if not 0 <= tensor.data_ptr() - self._address < self._used:
            if (memory := self.allocate(tensor.nbytes)) is None:
                return tensor
            # The strides that `to` would give, so that a batch with its channels last stays so.
            strides = torch.empty_like(tensor, device="meta").stride()
            tensor = view(memory, tensor.dtype, tensor.shape, strides).copy_(tensor)  # type: ignore[arg-type]
        return Staged(
            tensor.data_ptr() - self._address, tensor.dtype, tuple(tensor.shape), tensor.stride()
        )


def _aligned(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _address_of(memory: Any) -> int:
    return torch.frombuffer(memory, dtype=torch.uint8).data_ptr()


class _Slot:
    def __init__(self, file: StagingFile, offset: int, size: int) -> None:
        self.offset, self.size = offset, size
        os.ftruncate(file.fd, offset + size)
        self.memory = mmap.mmap(file.fd, size, offset=offset)
        self.address, self._pid = _address_of(self.memory), os.getpid()
        #: The stream through which it has been registered.
        self.registrar: SideStream | None = None

    def __del__(self) -> None:
        if hasattr(self, "registrar") and self._pid == os.getpid():
            if self.registrar is not None:
                self.registrar.unregister(self.address)
            self.memory.madvise(mmap.MADV_REMOVE)


class Loan:
    """One job's use of a slot, or of none if none was free."""

    def __init__(self, slots: Slots, slot: _Slot | None) -> None:
        self._slots, self._slot = slots, slot
        self.place = (0, 0) if slot is None else (slot.offset, slot.size)

    def __del__(self) -> None:
        if self._slot is not None:
            self._slots.returned.append(self._slot)

    def note(self, size: int) -> None:
        """Later slots are to hold a batch of this size."""
        self._slots.largest = max(self._slots.largest, size)

    def source(self, staged: Staged, stream: SideStream) -> Tensor:
        """The tensor in memory that `stream` can copy from, for as long as this loan lasts."""
        slot, slots = self._slot, self._slots
        assert slot is not None
        with slots.registering:
            if slot.registrar is None and not slots.has_failed:
                slots.has_failed = not stream.register(slot.address, slot.size)
                slot.registrar = None if slots.has_failed else stream
        memory: Any = memoryview(slot.memory)[staged.offset :]
        tensor = view(memory, staged.dtype, staged.shape, staged.strides)
        return stream.pin(tensor) if slot.registrar is None else tensor


class Slots:
    """A loader's slots, which together have at most `budget` bytes. They outlast its epochs."""

    def __init__(self, budget: int) -> None:
        self.file, self._room, self._end = StagingFile(), budget, 0
        self._budget, self._size, self.largest = budget, 0, 0
        self.returned: deque[_Slot] = deque()
        self.registering = threading.Lock()
        #: Whether CUDA has refused to register one. No more are made then.
        self.has_failed = False

    def lend(self) -> Loan:
        if self._size < self.largest:
            most = self._budget // mmap.PAGESIZE * mmap.PAGESIZE
            self._size = min(_aligned(int(self.largest * _HEADROOM), mmap.PAGESIZE), most)
        while self.returned:
            slot = self.returned.pop()
            if slot.size == self._size and (slot.registrar is not None or not self.has_failed):
                return Loan(self, slot)
            self._room += slot.size
            del slot
        if self.has_failed or not 0 < self._size <= self._room:
            return Loan(self, None)
        slot = _Slot(self.file, self._end, self._size)
        self._room, self._end = self._room - self._size, self._end + self._size
        return Loan(self, slot)
