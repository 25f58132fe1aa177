"""Copying batches to a device, or to pinned memory, on a thread that runs ahead of the loop."""

from __future__ import annotations

import functools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor
from torch.utils.data._utils.pin_memory import pin_memory

from .._adapters.torch import is_plain
from . import cuda
from .batches import mapped
from .staging import Loan, Staged, StagedBatch

#: How many batches may be on the device besides the one that the loop is given.
AHEAD = 2


class Transfers:
    """`convert` runs on the thread. It gives the batch, and the copies that `stream` has made."""

    def __init__(
        self,
        convert: Callable[[Any, Loan | None], tuple[Any, list[Tensor]]],
        enter_thread: Callable[[], None] | None = None,
        stream: cuda.SideStream | None = None,
    ) -> None:
        self._convert, self._stream = convert, stream
        self._thread = ThreadPoolExecutor(1, "pq.DataLoader", enter_thread)

    @staticmethod
    def to(device: torch.device) -> Transfers:
        if device.type != "cuda":
            return Transfers(lambda batch, _: (mapped(batch, lambda it: it.to(device)), []))
        stream = cuda.SideStream(device)
        return Transfers(functools.partial(_to_cuda, stream), stream.enter_thread, stream)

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
        return Transfers(lambda batch, _: (pin_memory(batch), []), enter)  # type: ignore[no-untyped-call]

    def begin(self, batch: Any, loan: Loan | None) -> Future[Any]:
        return self._thread.submit(self._convert, batch, loan)

    def finish(self, transfer: Future[Any]) -> Any:
        """Waits for the batch, on the loop's thread."""
        batch, copies = transfer.result()
        for copy in copies:
            assert self._stream is not None
            self._stream.hand_over(copy)
        return batch

    def close(self) -> None:
        # It does not wait, since a collection may close an epoch on that very thread.
        self._thread.shutdown(wait=False, cancel_futures=True)


def _to_cuda(stream: cuda.SideStream, batch: Any, loan: Loan | None) -> tuple[Any, list[Tensor]]:
    sources, copies = [], []

    def convert(part: Any) -> Any:
        if loan is not None and type(part) is Staged:
            sources.append(loan.source(part, stream))
        elif is_plain(part):
            sources.append(stream.pin(part))
        else:
            # Its tensors are not known to us, so it is copied as the loop itself would copy it.
            return part.to(stream.device)
        copies.append(stream.copy(sources[-1]))
        return copies[-1]

    if loan is not None and type(batch) is StagedBatch:
        loan.note(batch.size)
        batch = batch.batch
    try:
        return mapped(batch, convert), copies
    finally:
        # torch keeps only its own pinned memory alive for a copy, so the loan must last until here.
        stream.synchronize()
