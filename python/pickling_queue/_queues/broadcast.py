"""`Broadcast` and its `Subscriber`."""

from __future__ import annotations

import operator
from collections.abc import AsyncIterator
from multiprocessing import context
from queue import Full
from typing import Any, Generic, NoReturn, Self, TypeVar

from .. import _native
from .._adapters import MessageWriter, Tensors
from .._errors import ShutDown
from .._pickling.reducers import Reducer, Reducers, Table
from .base import checked
from .deadline import deadline_of
from .ends import Getter, Putter
from .named import channel_named

T = TypeVar("T")


class _Publisher(Putter[T]):
    _channel: _native.Broadcast
    _channel_type = _native.Broadcast


class _Reader(Getter[T]):
    _channel: _native.Subscriber


def _close(end: _Publisher[Any] | _Reader[Any]) -> None:
    end._closed = True
    end._channel.close()
    end._pauses.wake_all()


class Broadcast(Generic[T]):
    """A channel on which every subscriber gets every message, in one order.

    A message is pickled once, and its arrays are in memory once, however many subscribe. Each
    subscriber may write to them, and sees only its own writes. Pass the broadcast to a process as
    you would a queue, and call `subscribe` there.

    Args:
        capacity: How many of the last messages are kept, read or not.
        overwrite: Whether `put` drops the oldest message even if a subscriber has yet to read it.
            Otherwise it waits for the slowest subscriber that lives.
        ctx, reducers: As for `Queue`.

    Raises:
        ValueError: `capacity` is less than 1.
        OSError, SharedMemoryError: The process is out of descriptors, or the arena is full.

    >>> weights = pq.Broadcast(1, overwrite=True)
    >>> actor = weights.subscribe()
    >>> weights.put("old")
    >>> weights.put("new")
    >>> actor.get(timeout=1), actor.missed
    ('new', 1)
    """

    __module__ = "pickling_queue"

    def __init__(
        self,
        capacity: int,
        *,
        overwrite: bool = False,
        ctx: context.BaseContext | None = None,
        reducers: Table | None = None,
    ) -> None:
        self._end = _Publisher[T]()
        self._end._create(_channel_of(capacity, overwrite, None), ctx, reducers)

    @classmethod
    def create(
        cls,
        name: str,
        capacity: int,
        *,
        overwrite: bool = False,
        reducers: Table | None = None,
        tensors: Tensors = "numpy",
    ) -> Self:
        """Makes a broadcast that other Python or Rust programs can `open` by name.

        Args:
            name, tensors: As for `Queue.create`, whose rules and errors hold here too.
            capacity, overwrite, reducers: As for `Broadcast`.

        >>> import os
        >>> news = pq.Broadcast.create(f"news-{os.getpid()}", 8)
        >>> news.put("hello")
        >>> pq.Broadcast.open(f"news-{os.getpid()}").subscribe().get()
        'hello'
        """
        table, tensors = Reducers(reducers), checked(tensors)
        return cls._of(_channel_of(capacity, overwrite, name), table, tensors)

    @classmethod
    def open(
        cls,
        name: str,
        *,
        reducers: Table | None = None,
        tensors: Tensors = "numpy",
        timeout: float | None = 0,
    ) -> Self:
        """Joins the broadcast that a running program made with `create`.

        Args:
            name, reducers, tensors, timeout: As for `Queue.open`, whose errors it raises too.
        """
        table, tensors = Reducers(reducers), checked(tensors)
        return cls._of(channel_named(_native.Broadcast.open, name, timeout), table, tensors)

    @classmethod
    def _of(cls, channel: _native.Broadcast, reducers: Reducers, tensors: Tensors) -> Self:
        broadcast = cls.__new__(cls)
        broadcast._end = _Publisher()
        broadcast._end._open(channel, reducers, tensors)
        return broadcast

    @property
    def _channel(self) -> _native.Broadcast:
        self._end._check_open()
        return self._end._channel

    def put(self, obj: T, block: bool = True, timeout: float | None = None) -> None:
        """Publishes a snapshot of an object.

        Args:
            obj: Anything that can be pickled, but for sockets, connections and queues.
            block: Whether to wait for the slowest subscriber.
            timeout: The most seconds to wait, or `None` for no limit.

        Raises:
            queue.Full, SharedMemoryError, ShutDown, ValueError: As for `Queue.put`.
        """
        end = self._end
        if end._closed:
            end._check_open()
        deadline = None if block and timeout is None else deadline_of(block, timeout)
        if not end._encoder.native.put(obj, deadline):
            end._put_declined(obj, deadline)

    def put_nowait(self, obj: T) -> None:
        """The same as `put(obj, block=False)`."""
        self.put(obj, False)

    async def put_async(self, obj: T) -> None:
        """Like `put` of `obj`, for a task of an event loop. If cancelled, it has sent nothing."""
        await self._end.put_async(obj)

    def subscribe(self, *, late: bool = False) -> Subscriber[T]:
        """A new subscriber for this process, which starts at the oldest message that is still kept.

        Args:
            late: Whether it can do without messages that have been dropped already.

        Raises:
            ValueError: Some have been, though the broadcast does not overwrite. Or there are 1,024
                subscribers already.
        """
        subscriber = Subscriber[T]()
        subscriber._end = _Reader()
        subscriber._end._open_end(self._channel.subscribe(bool(late)), self._end._tensors)
        vars(subscriber)["get"] = subscriber._end.get  # It saves a tenth of a small message's time.
        return subscriber

    def subscribers(self) -> int:
        """How many subscribers live, in all processes. Peers may change that at any moment."""
        return self._channel.subscribers()

    def wait_for_subscribers(self, count: int, timeout: float | None = None) -> None:
        """Waits until there are enough subscribers, so that none of them misses the first messages.

        Args:
            count: How many there must be.
            timeout: The most seconds to wait, or `None` for no limit.

        Raises:
            TimeoutError: There were too few in time.
            ShutDown: The broadcast has been shut down.
        """
        try:
            self._channel.wait_for_subscribers(count, deadline_of(True, timeout))
        except Full:
            raise TimeoutError(f"{self.subscribers()} of {count} subscribers have come") from None

    def register(self, kind: type | str, reducer: Reducer) -> None:
        """Sets the `reducer` for a `kind` of object, as `Queue.register` does."""
        self._end.register(kind, reducer)

    def shutdown(self) -> None:
        """Makes `put` raise `ShutDown` in every process, and `get` too once it has read all."""
        self._channel.shutdown()

    def unlink(self) -> None:
        """Gives up the name, if this process created the broadcast with one."""
        self._end._channel.unlink()

    def close(self) -> None:
        """Gives up publishing and subscribing in this process. Its subscribers go on."""
        _close(self._end)

    @property
    def id(self) -> int:
        """The number that stands for this broadcast in `pq.stats()`, and in errors."""
        return self._channel.id()

    def __getstate__(self) -> tuple[Any, ...]:
        context.assert_spawning(self)
        return self._end.__getstate__()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._end = _Publisher()
        self._end.__setstate__(state)

    def _reduce_in_message(self, writer: MessageWriter) -> Any:
        return writer.placement.attach(lambda: self.__reduce_ex__(5))


def _channel_of(capacity: int, overwrite: bool, name: str | None) -> _native.Broadcast:
    if operator.index(capacity) < 1:
        raise ValueError(f"capacity must be at least 1, not {capacity}")
    return _native.Broadcast(capacity, bool(overwrite), name)


class Subscriber(Generic[T]):
    """One reader of a `Broadcast`, whose `subscribe` makes it.

    It ends when it is closed or dropped, or with its process, and it works in no other process.
    Threads may share one, and each message then goes to one of them. A `for` or `async for` loop
    over it ends when the broadcast is shut down. If no process has that any more, it raises.

    >>> steps = pq.Broadcast(8)
    >>> with steps.subscribe() as subscriber:
    ...     steps.put(1)
    ...     steps.shutdown()
    ...     list(subscriber)
    [1]
    """

    __module__ = "pickling_queue"

    _end: _Reader[T]
    _missed_at_close = 0

    def get(self, block: bool = True, timeout: float | None = None) -> T:
        """Returns the next message.

        Args:
            block: Whether to wait for one.
            timeout: The most seconds to wait, or `None` for no limit.

        Raises:
            queue.Empty: None came in time.
            ShutDown: It has read all, and the broadcast has been shut down.
            EOFError: It has read all, and no process has the broadcast any more.
            ValueError: It is closed, or belongs to another process.

        Whatever unpickling raises comes through too. The next call gives the next message.
        """
        return self._end.get(block, timeout)

    def get_nowait(self) -> T:
        """The same as `get(block=False)`."""
        return self._end.get(False)

    async def get_async(self) -> T:
        """Like `get`, for a task of an event loop. If cancelled, it has taken no message."""
        return await self._end.get_async()

    @property
    def missed(self) -> int:
        """How many messages it has skipped, because they had been overwritten."""
        return self._missed_at_close if self._end._closed else self._end._channel.missed()

    def qsize(self) -> int:
        """How many messages it could get now. Publishers may change that at any moment."""
        self._end._check_open()
        return self._end._channel.waiting()

    def empty(self) -> bool:
        """Whether it has read all that is kept. Publishers may change that at any moment."""
        return self.qsize() == 0

    def close(self) -> None:
        """Unsubscribes, so that no `put` waits for it."""
        self._missed_at_close = self.missed
        _close(self._end)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        try:
            return self._end.get()
        except ShutDown:
            raise StopIteration from None

    def __aiter__(self) -> AsyncIterator[T]:
        return self

    async def __anext__(self) -> T:
        try:
            return await self._end.get_async()
        except ShutDown:
            raise StopAsyncIteration from None

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a subscriber works only in the process that made it; pass the broadcast, subscribe "
            "there, and call wait_for_subscribers before the first put"
        )
