"""Every call to CUDA that the loader makes."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import threading
from typing import Any

import torch
from torch import Tensor

# cudaHostRegisterPortable: every device may read it.
_PORTABLE = 1


class SideStream:
    """Copies that run beside the loop's own work on the device."""

    def __init__(self, device: torch.device) -> None:
        index = torch.cuda.current_device() if device.index is None else device.index
        self.device = torch.device("cuda", index)
        self._stream = _stream_of(self.device)
        _keep_forks_from_collecting()

    def enter_thread(self) -> None:
        """Or else pinning would make a context on the first device."""
        torch.cuda.set_device(self.device)

    def pin(self, tensor: Tensor) -> Tensor:
        if tensor.is_pinned():
            return tensor
        # `pin_memory` would keep an expanded tensor's strides, and then fail to fill it.
        return torch.empty_like(tensor, pin_memory=True).copy_(tensor)

    def copy(self, source: Tensor) -> Tensor:
        """Only begins the copy. `source` must stay as it is until `synchronize` has returned."""
        with torch.cuda.stream(self._stream):
            return source.to(self.device, non_blocking=True)

    def synchronize(self) -> None:
        self._stream.synchronize()

    def hand_over(self, copy: Tensor) -> None:
        """On the loop's thread: its memory is not to be reused while the loop's kernels read it."""
        copy.record_stream(torch.cuda.current_stream(self.device))

    def register(self, address: int, size: int) -> bool:
        runtime: Any = torch.cuda.cudart()  # type: ignore[no-untyped-call]
        if int(runtime.cudaHostRegister(address, size, _PORTABLE)) == 0:
            return True
        # CUDA keeps the error for this thread's next kernel, which had better be this one.
        with contextlib.suppress(RuntimeError):
            torch.zeros(1, device=self.device).add_(1)
        return False

    def unregister(self, address: int) -> None:
        with torch.cuda.device(self.device):
            torch.cuda.cudart().cudaHostUnregister(address)  # type: ignore[no-untyped-call]


@functools.cache
def _stream_of(device: torch.device) -> torch.cuda.Stream:
    """One for all epochs, since torch reuses a stream's free memory only on that stream."""
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


@functools.cache
def _keep_forks_from_collecting() -> None:
    """Freeing a batch that was handed over calls CUDA, which aborts a forked child.

    Such a batch may be garbage that is yet to be collected. So a child collects nothing inherited.
    """
    forking = threading.local()

    def pause() -> None:
        forking.was_collecting = gc.isenabled()
        gc.disable()

    def resume() -> None:
        if getattr(forking, "was_collecting", False):
            gc.enable()

    os.register_at_fork(before=pause, after_in_parent=resume, after_in_child=gc.freeze)
    os.register_at_fork(after_in_child=resume)
