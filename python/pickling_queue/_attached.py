"""What Rust's pickles call to rebuild descriptors and queues. These names are fixed."""

import fcntl
import io
import os
import socket
import stat
from typing import Any

from . import _descriptors, _queue
from ._native import Channel
from ._reducers import Reducers


def descriptor(index: int) -> socket.socket | io.FileIO:
    attached = _descriptors.take(index)
    if stat.S_ISSOCK(os.fstat(attached.fileno()).st_mode):
        return socket.socket(fileno=attached.detach())
    access = fcntl.fcntl(attached.fileno(), fcntl.F_GETFL) & os.O_ACCMODE
    file = io.FileIO(attached.fileno(), {os.O_RDONLY: "r", os.O_WRONLY: "w"}.get(access, "r+"))
    attached.detach()
    return file


def Queue(indices: list[int]) -> _queue.Queue[Any]:
    channel = Channel.attach([_descriptors.take(index) for index in indices])
    return _queue.Queue._of(channel, Reducers(), "numpy")


# A half is a queue with one end closed.
Sender = Receiver = Queue
