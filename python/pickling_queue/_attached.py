"""What Rust's pickles call to rebuild descriptors, queues and broadcasts. Its names are fixed."""

import fcntl
import io
import os
import socket
import stat
from typing import Any

from . import _native
from ._pickling import descriptors
from ._pickling.reducers import Reducers
from ._queues import broadcast, queue


def descriptor(index: int) -> socket.socket | io.FileIO:
    attached = descriptors.take(index)
    if stat.S_ISSOCK(os.fstat(attached.fileno()).st_mode):
        return socket.socket(fileno=attached.detach())
    access = fcntl.fcntl(attached.fileno(), fcntl.F_GETFL) & os.O_ACCMODE
    file = io.FileIO(attached.fileno(), {os.O_RDONLY: "r", os.O_WRONLY: "w"}.get(access, "r+"))
    attached.detach()
    return file


def Queue(indices: list[int]) -> queue.Queue[Any]:
    channel = _native.Queue.attach([descriptors.take(index) for index in indices])
    return queue.Queue._of(channel, Reducers(), "numpy")


def Broadcast(indices: list[int]) -> broadcast.Broadcast[Any]:
    channel = _native.Broadcast.attach([descriptors.take(index) for index in indices])
    return broadcast.Broadcast._of(channel, Reducers(), "numpy")


# A half is a queue with one end closed.
Sender = Receiver = Queue
