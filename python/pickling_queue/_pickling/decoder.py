"""Messages to objects."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .._adapters import Tensors
from . import descriptors

if TYPE_CHECKING:
    from .._native import _Incoming


def decode(message: _Incoming, tensors: Tensors = "numpy") -> Any:
    if isinstance(message, bytes):
        return pickle.loads(message)
    if isinstance(message, list):
        return message[0]
    data, blocks, attached, from_python = message
    loads: Callable[..., Any] = pickle.loads
    if tensors == "torch" and not from_python:
        from .._adapters import rust_tensors

        loads = rust_tensors.loads
    if not attached:
        return loads(data, buffers=blocks)
    try:
        with descriptors.reading(attached):
            return loads(data, buffers=blocks)
    finally:
        # A traceback would keep them open. The list must still show that there were some.
        attached[:] = [None] * len(attached)  # type: ignore[list-item]
