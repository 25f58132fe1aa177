"""Every call to CUDA that the loader makes."""

from __future__ import annotations

import contextlib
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
        self._stream = torch.cuda.Stream(self.device)  # type: ignore[no-untyped-call]

    def enter_thread(self) -> None:
        """Or else pinning would make a context on the first device."""
        torch.cuda.set_device(self.device)

    def pin(self, tensor: Tensor) -> Tensor:
        return tensor.pin_memory()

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
