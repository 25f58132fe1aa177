"""Sending a process, with its arguments, to a child that is started by spawn or forkserver."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable
from typing import Any, TypeAlias

from .._adapters import Memory
from .._native import Assigned, Block, Channel
from .._pickling import handover, main_module
from .._pickling.encoder import Call, Encoder
from .._pickling.reducers import Reducers

#: Snapshots by the identity of their source, which is kept so that no other takes its place.
Snapshots: TypeAlias = dict[int, tuple[object, Block]]

# Each such array takes a mapping, of which a process may have about 65,000.
_COPY_ON_WRITE_FROM = 4 << 20

#: Each is asked about every process that is started. Processes for which one gives the same
#: snapshots read one copy of each large array between them. Higher layers add to it.
SNAPSHOT_FINDERS: list[Callable[[Any], Snapshots | None]] = []


def start(launch: Callable[[Any], object], process: Any) -> object:
    """Starts `process` through `launch`, which is the standard launcher of its start method."""
    main, hidden = sys.modules["__main__"], contextlib.nullcontext()
    # The standard launcher would have the child run a file such as "<stdin>".
    is_misnamed = hasattr(main, "__file__") and not os.path.isfile(main.__file__ or "")
    with Assigned(main, "__file__", None) if is_misnamed else hidden:
        popen = launch(_StandIn(process))
    handover.release(popen)
    return popen


class _StandIn:
    """What the standard launcher pickles. It arrives as the process."""

    def __init__(self, process: Any) -> None:
        self._process = process

    def __getattr__(self, name: str) -> Any:
        return getattr(self._process, name)

    def __reduce__(self) -> Any:
        process = self._process
        found = (find(process) for find in SNAPSHOT_FINDERS)
        snapshots = next((it for it in found if it is not None), None)
        reducers = getattr(process, "_reducers", None) or Reducers()
        return handover.reduce(process, lambda it: _ArgumentEncoder(it, reducers, snapshots))


class _ArgumentEncoder(Encoder):
    def __init__(self, channel: Channel, reducers: Reducers, snapshots: Snapshots | None) -> None:
        super().__init__(channel, reducers)
        self._allocate, self._snapshots = channel.allocate, snapshots
        self.sends_main = not main_module.is_importable()

    def snapshot(self, source: object, size: int, fill: Callable[[Memory], None]) -> object:
        if self._snapshots is None or size < _COPY_ON_WRITE_FROM:
            return super().snapshot(source, size, fill)
        if id(source) not in self._snapshots:
            fill(block := self._allocate(size, None))
            self._snapshots[id(source)] = source, block
        return Call(Block.private_view, self.handle(self._snapshots[id(source)][1]))
