"""Messages to objects."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable
from typing import Any

from .._adapters import Tensors
from .._native import Block, Message
from .._private.stdlib import is_import_locked, unlock_imports
from . import descriptors

_FIRST_BUFFER = pickle.PROTO + b"\5" + pickle.NEXT_BUFFER + pickle.STOP


def decode(message: Message, tensors: Tensors = "numpy") -> Any:
    makes_torch_tensors = tensors == "torch" and not message.is_given
    if not makes_torch_tensors and (obj := message.try_decode()) is not message:
        return obj
    was_locked = is_import_locked()
    try:
        if makes_torch_tensors:
            from .._adapters import rust_tensors

            return _load(rust_tensors.loads, message, message.blocks)
        if message.is_plain:
            return pickle.loads(message.pickle)
        return _load(pickle.loads, message, message.blocks)
    finally:
        if is_import_locked() and not was_locked:
            unlock_imports()


def decode_job(message: Message) -> Any:
    """For one that the codec has declined.

    The parent keeps the blocks for another try, so the job gets copies. Large ones are lazy.
    """
    return _load(pickle.loads, message, map(Block.writable, message.blocks))


def loads(data: bytes) -> Any:
    """For a pickle that refers to nothing."""
    return decode(Message([data]))


def _load(load: Callable[..., Any], message: Message, buffers: Iterable[Block]) -> Any:
    if not (attached := message.descriptors):
        return load(message.pickle, buffers=buffers)
    try:
        with descriptors.reading(attached):
            return load(message.pickle, buffers=buffers)
    finally:
        # A traceback would keep them open.
        for descriptor in attached:
            descriptor.close()


def holding(obj: Any) -> Message:
    """A message, for this process alone, that decodes to `obj` itself.

    The object takes the place of a buffer, which the unpickler hands over unseen.
    """
    return Message([_FIRST_BUFFER], [obj])
