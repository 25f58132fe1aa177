"""Sending a process, with its arguments, to a child that is started by spawn or forkserver."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable
from typing import Any

from .._native import Assigned, Channel
from .._pickling import handover, main_module
from .._pickling.encoder import Encoder
from .._pickling.reducers import Reducers

#: Each is asked about every process that is started, and may give an encoder for its arguments in
#: place of the usual one. Higher layers add to it.
ENCODER_MAKERS: list[Callable[[Any, Channel, Reducers], Encoder | None]] = []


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
        reducers = getattr(process, "_reducers", None) or Reducers()

        def new_encoder(channel: Channel) -> Encoder:
            made = (make(process, channel, reducers) for make in ENCODER_MAKERS)
            encoder = next(filter(None, made), None) or Encoder(channel, reducers)
            encoder.sends_main = not main_module.is_importable()
            return encoder

        return handover.reduce(process, new_encoder)
