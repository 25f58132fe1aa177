"""`Queue`, with its names, and `JoinableQueue`."""

from __future__ import annotations

from multiprocessing import context
from typing import Self, TypeVar

from .. import _native
from .._adapters import Tensors
from .._errors import WorkerDied
from .._native import Tasks
from .._pickling.reducers import Reducers, Table
from .base import BaseQueue, channel_of, checked
from .deadline import deadline_of
from .named import channel_named

T = TypeVar("T")


class Queue(BaseQueue[T]):
    """A `multiprocessing.Queue` that no kill can wedge, and that is quick with arrays and tensors.

    `put` pickles its object before it returns. So the message outlives its sender, and a pickling
    error is raised where it is made.

    Args:
        maxsize: `put` waits while this many messages are unread. With 0 there is no limit.
        ctx: A context from `get_context`, whose reducers the queue then uses too.
        capacity_bytes: `put` also waits while this many bytes are unread, arrays included. An empty
            queue takes a message of any size.
        reducers: A dict from types, or their full names, to reducers. See `register`.

    Raises:
        ValueError: `capacity_bytes` is less than 1.
        OSError, SharedMemoryError: The process is out of descriptors, or the arena is full.

    >>> import numpy as np
    >>> queue = pq.Queue(8)
    >>> queue.put({"image": np.zeros((3, 224, 224))})
    >>> queue.get(timeout=1)["image"].shape
    (3, 224, 224)
    """

    __module__ = "pickling_queue"

    def __init__(
        self,
        maxsize: int = 0,
        *,
        ctx: context.BaseContext | None = None,
        capacity_bytes: int | None = None,
        reducers: Table | None = None,
    ) -> None:
        self._create(channel_of(maxsize, capacity_bytes), ctx, reducers)

    @classmethod
    def create(
        cls,
        name: str,
        maxsize: int = 0,
        *,
        capacity_bytes: int | None = None,
        reducers: Table | None = None,
        tensors: Tensors = "numpy",
    ) -> Self:
        """Makes a queue that other Python or Rust programs can `open` by name.

        They must run as the same user, in the same network and PID namespaces. The name lasts until
        this process unlinks, closes or drops the queue, or ends in any way.

        Args:
            name: From 1 to 80 bytes.
            maxsize, capacity_bytes, reducers: As for `Queue`.
            tensors: As for `open`.

        Raises:
            FileExistsError: A running program has a queue of this name.
            ValueError: The name is empty or too long.

        >>> import os
        >>> jobs = pq.Queue.create(f"jobs-{os.getpid()}")
        >>> pq.Queue.open(f"jobs-{os.getpid()}").put("hello")
        >>> jobs.get()
        'hello'
        """
        table, tensors = Reducers(reducers), checked(tensors)
        return cls._of(channel_of(maxsize, capacity_bytes, name), table, tensors)

    @classmethod
    def open(
        cls,
        name: str,
        *,
        reducers: Table | None = None,
        tensors: Tensors = "numpy",
        timeout: float | None = 0,
    ) -> Self:
        """Joins the queue that a running program made with `create`.

        Args:
            name: The name that it was created with.
            reducers: As for `Queue`.
            tensors: What a tensor from Rust arrives as. With `"numpy"` it is a read-only array.
                With `"torch"` it is a writable tensor, which is copied only if Rust still holds it.
            timeout: The most seconds to wait for it to be created, or `None` for no limit.

        Raises:
            FileNotFoundError: No program of this user, in this network namespace, has that name.
            PermissionError: Its creator is in another PID namespace, or is of another release.
        """
        table, tensors = Reducers(reducers), checked(tensors)
        return cls._of(channel_named(_native.Queue.open, name, timeout), table, tensors)

    @classmethod
    def _of(cls, channel: _native.Queue, reducers: Reducers, tensors: Tensors) -> Self:
        queue = cls.__new__(cls)
        queue._open(channel, reducers, tensors)
        return queue

    def unlink(self) -> None:
        """Gives up the queue's name, if this process created it with one."""
        self._channel.unlink()

    def put(self, obj: T, block: bool = True, timeout: float | None = None) -> None:
        """Adds a snapshot of an object. Changing the object afterwards does not change the message.

        Args:
            obj: Anything that can be pickled, lambdas included.
            block: Whether to wait for room.
            timeout: The most seconds to wait, or `None` for no limit.

        Raises:
            queue.Full: There was no room in time. It is a `Busy` if a held lock was the cause.
            SharedMemoryError: The arena has no room for the object's arrays.
            ShutDown: The queue has been shut down.
            ValueError: This process has closed the queue.

        Whatever pickling raises comes through too. After any of these, nothing has been sent.
        """
        if self._closed:
            self._check_open()
        deadline = None if block and timeout is None else deadline_of(block, timeout)
        # This is `_put`, without the tenth of a small message's time that calling it takes.
        self._has_put = True
        if not self._encoder.native.put(obj, deadline):
            self._put_declined(obj, deadline)

    def put_nowait(self, obj: T) -> None:
        """The same as `put(obj, block=False)`."""
        self.put(obj, False)

    def get_nowait(self) -> T:
        """The same as `get(block=False)`."""
        return self.get(False)

    def qsize(self) -> int:
        """How many messages are unread. A peer may change that at any moment."""
        return self._at_close[0] if self._closed else self._channel.waiting()

    def empty(self) -> bool:
        """Whether no message is unread. A peer may change that at any moment."""
        # The standard queue gives up its pipe on closing only if it has been used for a put.
        if self._closed and self._has_put:
            raise OSError("handle is closed")
        return self.qsize() == 0

    def full(self) -> bool:
        """Whether `put` would wait. A peer may change that at any moment."""
        return self._at_close[1] if self._closed else self._channel.is_full()

    def close(self) -> None:
        """Gives up the queue in this process. What it has put stays there for the others."""
        if not self._closed:
            try:
                self._at_close = self._channel.waiting(), self._channel.is_full()
            except OSError:
                self._at_close = 0, False
            self._closed = True
        self._channel.close()
        self._pauses.wake_all()

    def join_thread(self) -> None:
        """Does nothing, since no thread feeds this queue."""
        if not self._closed:
            raise AssertionError(f"Queue {self!r} not closed")

    def cancel_join_thread(self) -> None:
        """Does nothing, since no thread feeds this queue."""

    @property
    def _maxsize(self) -> int:
        return self._channel.capacity() or 2**31 - 1


class JoinableQueue(Queue[T]):
    """A `Queue` with `task_done` and `join`.

    Args:
        maxsize, ctx, capacity_bytes, reducers: As for `Queue`.

    >>> queue = pq.JoinableQueue()
    >>> queue.put("job")
    >>> queue.get()
    'job'
    >>> queue.task_done()
    >>> queue.join()
    """

    __module__ = "pickling_queue"

    _tasks: Tasks

    def _open(self, channel: _native.Queue, reducers: Reducers, tensors: Tensors = "numpy") -> None:
        super()._open(channel, reducers, tensors)
        self._tasks = channel.tasks()

    def task_done(self) -> None:
        """Says that the work on one message is done.

        Raises:
            ValueError: It has been called once for every message already.
        """
        if not self._tasks.finish_one():
            raise ValueError("task_done() called too many times")

    def join(self) -> None:
        """Waits until `task_done` has been called for every message that was put.

        Raises:
            WorkerDied: A process has ended with tasks that it had got and not finished. To go on
                without those, call `task_done` for each, and join again.
        """
        if (lost := self._tasks.wait()) is not None:
            count, pid = lost
            text = f"process {pid} ended without calling task_done, and {count} task(s) are lost"
            raise WorkerDied(text, pid)
