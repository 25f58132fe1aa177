"""Sending a process, with its arguments, to a child that is started by spawn or forkserver."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable
from typing import Any, Protocol

from .._native import Assigned
from .._pickling import handover, main_module
from .._pickling.options import EncoderOptions
from .._pickling.reducers import Reducers


class Role(Protocol):
    """What is special about a process that a library starts. It travels with the process."""

    def before_pickling(self, process: Any, options: EncoderOptions) -> None:
        """Is called under spawn and forkserver. It may change the process's arguments."""

    def launch_from_server(self, process: Any) -> object:
        """Takes the place of the standard forkserver's launcher."""

    def prepare(self, process: Any) -> None:
        """Is called in the child, just before its `run`."""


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
        options = EncoderOptions(reducers=reducers, sends_main=not main_module.is_importable())
        if (role := vars(process).get("_role")) is not None:
            role.before_pickling(process, options)
        return handover.reduce(process, options)
