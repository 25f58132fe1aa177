"""The package's own exceptions. The native module raises them by name."""

import pickle
import queue
import sys
from collections.abc import Iterable
from concurrent.futures.process import BrokenProcessPool
from typing import Any


class Busy(queue.Empty, queue.Full):
    """A lock stayed held past the deadline, as when a debugger has stopped the peer that holds it.

    The standard queue reports this as `Empty` or `Full`, so handlers for those catch it too. The
    call had no effect, and can be tried again.

    >>> import queue
    >>> issubclass(pq.Busy, queue.Empty) and issubclass(pq.Busy, queue.Full)
    True
    """

    __module__ = "pickling_queue"


if sys.version_info >= (3, 13):
    ShutDown = queue.ShutDown
else:

    class ShutDown(Exception):
        """The queue was shut down. From Python 3.13, this is `queue.ShutDown`."""

        __module__ = "pickling_queue"


class SharedMemoryError(MemoryError):
    """The arena has reached one of its limits. The message has the sizes and the largest holders.

    >>> try:
    ...     pq.empty(1 << 50, "uint8")
    ... except pq.SharedMemoryError as error:
    ...     print(str(error).startswith("cannot allocate"))
    True
    """

    __module__ = "pickling_queue"


class DecodeError(pickle.UnpicklingError):
    """`get_many` took a message that does not unpickle.

    `get` raises it too, in place of an exception that would pass for a timeout or for the end.

    Args:
        message: What went wrong. The first failure is also the exception's `__cause__`.
        items: The other messages that were taken, decoded and in order. It is an attribute too.

    >>> class Broken:
    ...     def __reduce__(self):
    ...         return int, ("not a number",)
    >>> queue = pq.Queue()
    >>> queue.put_many([1, Broken(), 3])
    >>> try:
    ...     queue.get_many()
    ... except pq.DecodeError as error:
    ...     print(error.items)
    [1, 3]
    """

    __module__ = "pickling_queue"

    def __init__(self, message: str, items: Iterable[Any] = ()) -> None:
        super().__init__(message)
        self.items = list(items)


class WorkerDied(BrokenProcessPool):
    """A job's worker was killed or exited, on the job's last try. The pool itself goes on.

    `JoinableQueue.join` raises it too, if a reader has ended with a task.

    Args:
        message: Which job it was, in which process, and how that ended.
        pid: The id of that process. It is an attribute too.
        exitcode: Its exit status, or minus the signal that ended it. It is an attribute too.

    >>> import os
    >>> with pq.Executor(1) as pool:
    ...     pool.submit(os._exit, 3).exception().exitcode
    3
    """

    __module__ = "pickling_queue"

    def __init__(self, message: str, pid: int | None = None, exitcode: int | None = None) -> None:
        super().__init__(message)
        self.pid, self.exitcode = pid, exitcode


class FileError(ValueError):
    """A file is damaged, is of a kind that is not handled, or passes a limit.

    >>> import io
    >>> pq.load(io.BytesIO(b"\\x89HDF"))
    Traceback (most recent call last):
    pickling_queue.FileError: it is an HDF5 file; use h5py
    """

    __module__ = "pickling_queue"


class FileEnded(FileError, EOFError):
    """A stream has no more values. One that ends within a value is damaged instead."""


class FileTooLarge(FileError, SharedMemoryError):
    """There is no memory for a file's arrays."""


class TooManyDescriptors(OSError):
    """The queue can hold no more descriptors, so these must be fetched from the sender."""


class QueueRefused(OSError):
    """A job's message could not be put on the queue."""
