"""Copying batches to a device, or to pinned memory, on a thread that runs ahead of the loop."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._adapters.torch import is_plain
from .._private.torch import pin_memory
from . import cuda
from .batches import mapped
from .copying_thread import CopyingThread
from .staging import Loan, Staged, StagedBatch

#: How many batches may be on the device besides the one that the loop is given.
AHEAD = 2


@dataclass
class _Unmoved:
    """A part of a batch that is left for the loop's thread to move by its own `to`.

    Its tensors are not known to us. If another stream made them, they could not be handed over,
    and their memory would be reused while the loop's kernels still read it.
    """

    part: Any

    def to(self, device: torch.device) -> Any:
        return self.part.to(device)


@dataclass
class _Converted:
    batch: Any
    #: The tensors that the side stream has made.
    copies: Sequence[Tensor] = ()
    has_unmoved: bool = False


class Transfers:
    """`convert` runs on the thread, after `enter_thread`."""

    def __init__(
        self,
        convert: Callable[[Any, Loan | None], _Converted],
        enter_thread: Callable[[], None] = lambda: None,
        stream: cuda.SideStream | None = None,
    ) -> None:
        self._convert, self._stream = convert, stream
        self._thread = CopyingThread(enter_thread)

    @staticmethod
    def to(device: torch.device) -> Transfers:
        if device.type == "cuda":
            stream = cuda.SideStream(device)
            return Transfers(functools.partial(_to_cuda, stream), stream.enter_thread, stream)
        # Which of several devices is the current one is a setting of each thread.
        current = getattr(getattr(torch, device.type, None), "current_device", None)
        if device.index is None and device.type != "cpu" and current is not None:
            device = torch.device(device.type, current())
        return Transfers(lambda batch, _: _Converted(mapped(batch, lambda it: it.to(device))))

    @staticmethod
    def to_pinned_memory() -> Transfers | None:
        """`None` if there is no accelerator to pin it for."""
        enter: Callable[[], None]
        if torch.cuda.is_available():
            enter = functools.partial(torch.cuda.set_device, torch.cuda.current_device())
        elif (other := getattr(torch, "accelerator", None)) and other.is_available():
            enter = functools.partial(other.set_device_index, other.current_device_index())
        else:
            return None
        return Transfers(lambda batch, _: _Converted(pin_memory(batch)), enter)

    def begin(self, batch: Any, loan: Loan | None) -> Future[Any]:
        return self._thread.submit(functools.partial(self._convert, batch, loan))

    def finish(self, transfer: Future[_Converted]) -> Any:
        """Waits for the batch, on the loop's thread."""
        done, stream = transfer.result(), self._stream
        if stream is None:
            return done.batch
        for copy in done.copies:
            stream.hand_over(copy)
        if not done.has_unmoved:
            return done.batch
        return mapped(done.batch, lambda it: it.to(stream.device) if type(it) is _Unmoved else it)

    def close(self) -> None:
        self._thread.close()


def _to_cuda(stream: cuda.SideStream, batch: Any, loan: Loan | None) -> _Converted:
    sources, copies, unmoved = [], [], []

    def convert(part: Any) -> Any:
        if loan is not None and type(part) is Staged:
            sources.append(loan.source(part, stream))
        elif is_plain(part):
            sources.append(stream.pin(part))
        else:
            unmoved.append(_Unmoved(part))
            return unmoved[-1]
        copies.append(stream.copy(sources[-1]))
        return copies[-1]

    if loan is not None and type(batch) is StagedBatch:
        loan.note(batch.size)
        batch = batch.batch
    try:
        return _Converted(mapped(batch, convert), copies, bool(unmoved))
    finally:
        # torch keeps only its own pinned memory alive for a copy, so the loan must last until here.
        stream.synchronize()
