"""The package's own exceptions. The native module raises them by name."""

import pickle
import queue
import sys
from collections.abc import Iterable
from typing import Any


class Busy(queue.Empty, queue.Full):
    """A lock stayed held past the deadline, as when a peer is stopped.

    The standard queue reports this as `Empty` or `Full`, so handlers for those catch it too.
    """

    __module__ = "pickling_queue"


if sys.version_info >= (3, 13):
    ShutDown = queue.ShutDown
else:

    class ShutDown(Exception):
        """The queue was shut down. From Python 3.13, this is `queue.ShutDown`."""

        __module__ = "pickling_queue"


class SharedMemoryError(MemoryError):
    """The arena has reached one of its limits."""

    __module__ = "pickling_queue"


class DecodeError(pickle.UnpicklingError):
    """`get_many` took a message that does not decode. The others that it took are in `items`."""

    __module__ = "pickling_queue"

    def __init__(self, message: str, items: Iterable[Any] = ()) -> None:
        super().__init__(message)
        self.items = list(items)


class FileError(ValueError):
    """A file is damaged, is of a kind that is not handled, or passes a limit."""

    __module__ = "pickling_queue"


class FileTooLarge(FileError, SharedMemoryError):
    """There is no memory for a file's arrays."""


class TooManyDescriptors(OSError):
    """The queue can hold no more descriptors, so these must be fetched from the sender."""
