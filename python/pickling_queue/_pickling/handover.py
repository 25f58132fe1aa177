"""Passing objects to a process that is being started, as a message on a queue of their own.

Left to `ForkingPickler`, a shared array would be copied, and a lambda would be an error.
"""

from __future__ import annotations

import pickle
import threading
from multiprocessing import context, reduction
from typing import Any

from .._native import Assigned, Message, Queue
from . import descriptors
from .decoder import decode
from .encoder import encoder_for
from .options import EncoderOptions

_unpacking = threading.local()


def reduce(obj: object, options: EncoderOptions | None = None) -> Any:
    """Reduces `obj` for the process that is being started."""
    context.assert_spawning(obj)
    channel = Queue()
    channel.put(encoder_for(channel, options or EncoderOptions()).encode(obj), None)
    channel.close(receive=False)
    # Its descriptors must stay open until the process has them.
    vars(context.get_spawning_popen()).setdefault("_handovers", []).append(channel)
    return unpack, ([reduction.DupFd(fd) for fd in channel.lend()],)


def release(popen: object) -> None:
    """Lets go of the queues that were handed over to a process, which has now started."""
    vars(popen).pop("_handovers", None)


def unpack(handles: list[descriptors.Handle]) -> Any:
    channel = Queue.attach(descriptors.claim(handles))
    # Importing the main module again may have made an arena that the parent does not have.
    channel.adopt_arena()
    channel.get(taken := list[Message](), 1, None)
    return decode(taken[0])


def loads(data: bytes, objects: list[object]) -> Any:
    """Unpickles `data`, whose calls of `deferred` stand for these `objects`."""
    with Assigned(_unpacking, "deferred", objects):
        return pickle.loads(data)


def deferred(index: int) -> object:
    """One of the objects that `loads` was given."""
    return _unpacking.deferred[index]
