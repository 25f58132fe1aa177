"""`Queue`, with its names, and `JoinableQueue`."""

from __future__ import annotations

from multiprocessing import context
from typing import Self, TypeVar

from .._adapters import Tensors
from .._native import Channel, Tasks
from .._pickling.reducers import Reducers, Table
from .._stored import stored
from .base import BaseQueue, channel_of, reducers_of
from .deadline import deadline_of

T = TypeVar("T")


@stored
class Queue(BaseQueue[T]):
    """A `multiprocessing.Queue` that no kill can wedge, and that is quick with arrays and tensors.

    `put` pickles its object before it returns, so the message outlives its sender, and a pickling
    error is raised where it is made. It waits only while `maxsize` messages, or `capacity_bytes`
    of them, are unread. An empty queue takes a message of any size.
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
        self._open(channel_of(maxsize, capacity_bytes), reducers_of(ctx, reducers))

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
        """Makes a queue that any Python or Rust program of the same user can open by `name`.

        The name lasts until this process unlinks, closes or drops the queue, or ends in any way.
        `tensors` is as for `open`.
        """
        table, tensors = Reducers(reducers), _checked(tensors)
        return cls._of(channel_of(maxsize, capacity_bytes, name), table, tensors)

    @classmethod
    def open(cls, name: str, *, reducers: Table | None = None, tensors: Tensors = "numpy") -> Self:
        """Joins the queue that a running program of the same user created as `name`.

        A tensor from Rust arrives as a read-only NumPy array. With `tensors="torch"` it is a
        writable torch tensor, which is copied only if Rust still holds it.
        """
        table, tensors = Reducers(reducers), _checked(tensors)
        return cls._of(Channel.open(name), table, tensors)

    @classmethod
    def _of(cls, channel: Channel, reducers: Reducers, tensors: Tensors) -> Self:
        queue = cls.__new__(cls)
        queue._open(channel, reducers, tensors)
        return queue

    def unlink(self) -> None:
        """Gives up the queue's name, if this process created it with one."""
        self._channel.unlink()

    def put(self, obj: T, block: bool = True, timeout: float | None = None) -> None:
        """Adds a snapshot of `obj`. Raises `Full` if there is no room in time."""
        if self._closed:
            self._check_open()
        self._put(obj, None if block and timeout is None else deadline_of(block, timeout), False)

    def put_nowait(self, obj: T) -> None:
        self.put(obj, False)

    def get_nowait(self) -> T:
        return self.get(False)

    def qsize(self) -> int:
        """How many messages are unread. A peer may change that at any moment."""
        return self._at_close[0] if self._closed else self._channel.waiting()

    def empty(self) -> bool:
        # The standard queue gives up its pipe on closing only if it has been used for a put.
        if self._closed and self._has_put:
            raise OSError("handle is closed")
        return self.qsize() == 0

    def full(self) -> bool:
        return self._at_close[1] if self._closed else self._channel.is_full()

    def close(self) -> None:
        """Gives up the queue in this process. What it has put stays there for the others."""
        if not self._closed:
            try:
                self._at_close = self._channel.waiting(), self._channel.is_full()
            except OSError:
                self._at_close = 0, False
            self._closed = True
        self._channel.close(send=True, receive=True)

    def join_thread(self) -> None:
        """Does nothing, since no thread feeds this queue."""
        if not self._closed:
            raise AssertionError(f"Queue {self!r} not closed")

    def cancel_join_thread(self) -> None:
        """Does nothing, since no thread feeds this queue."""

    @property
    def _maxsize(self) -> int:
        return self._channel.capacity() or 2**31 - 1


def _checked(tensors: Tensors) -> Tensors:
    if tensors not in ("numpy", "torch"):
        raise ValueError(f'tensors must be "numpy" or "torch", not {tensors!r}')
    return tensors


@stored
class JoinableQueue(Queue[T]):
    """A `Queue` with `task_done` and `join`."""

    __module__ = "pickling_queue"

    _tasks: Tasks

    def _open(self, channel: Channel, reducers: Reducers, tensors: Tensors = "numpy") -> None:
        super()._open(channel, reducers, tensors)
        self._tasks = channel.tasks()

    def task_done(self) -> None:
        """Says that the work on one message is done."""
        if not self._tasks.finish_one():
            raise ValueError("task_done() called too many times")

    def join(self) -> None:
        """Waits until `task_done` has been called for every message that was put."""
        self._tasks.wait()
