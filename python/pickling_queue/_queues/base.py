"""What all three queues have in common."""

from __future__ import annotations

import operator
import weakref
from collections.abc import AsyncIterator, Iterable
from typing import Any, NamedTuple, TypeVar

from .. import _native
from .._adapters import Tensors
from .._errors import DecodeError, ShutDown, TooManyDescriptors
from .._native import Message, Tasks
from .._pickling.decoder import decode
from .._pickling.reducers import Reducers
from .._signals import is_interrupt
from . import interrupts
from .deadline import deadline_of
from .ends import Getter, Putter
from .leaving import leave_at_exit
from .stdlib import Reader, ReadLock, Writer

T = TypeVar("T")


class Stats(NamedTuple):
    """What `Queue.stats` returns: a queue and its arena at about one moment.

    Attributes:
        messages: The messages that wait in this queue.
        bytes_in_use: The arena's bytes that some process or unread message holds.
        bytes_cached: Its other bytes: tables, padding, and free pages that are kept for reuse.
        bytes_limit: The most bytes that may be in use.
        processes: The live processes that are attached to the arena.
        recoveries: How often a lock was taken over from a dead holder.

    >>> queue = pq.Queue()
    >>> queue.put("job")
    >>> queue.stats().messages
    1
    """

    messages: int
    bytes_in_use: int
    bytes_cached: int
    bytes_limit: int
    processes: int
    recoveries: int


class BaseQueue(Putter[T], Getter[T]):
    """The base of `Queue`, `JoinableQueue` and `SimpleQueue`."""

    _channel: _native.Queue
    _channel_type = _native.Queue

    def _open(self, channel: _native.Queue, reducers: Reducers, tensors: Tensors = "numpy") -> None:
        super()._open(channel, reducers, tensors)
        self._tasks: Tasks | None = None
        self._ends: weakref.WeakValueDictionary[type, Any] | None = None
        # The threads that have asked for the descriptor, with the writers that had died by then.
        self._watchers: dict[int, int] = {}
        self._is_read_locked = False
        self._reserved: list[Message] = []
        leave_at_exit(self)

    #: For `_reader.recv`, which must not go through a subclass's `get`.
    _get = Getter.get

    def put_many(self, objs: Iterable[T], block: bool = True, timeout: float | None = None) -> None:
        """Puts several objects in order, taking the lock once if there is room for all.

        Args:
            objs: The objects. If one cannot be pickled, none is put.
            block: Whether to wait for room.
            timeout: The most seconds to wait for all of them, or `None` for no limit.

        Raises:
            queue.Full: There was no room in time. The exception's `sent` says how many are in the
                queue, as it does for any other error of `put`.

        >>> queue = pq.Queue()
        >>> queue.put_many("abc")
        >>> queue.get_many(2)
        ['a', 'b']
        """
        self._check_open()
        objs, deadline = list(objs), deadline_of(block, timeout)
        encode, declined = self._encoder.native.encode, self._encoder.encode_declined
        unsent: list[Any] = [encode(obj, deadline) or declined(obj, deadline) for obj in objs]
        try:
            try:
                self._channel.put_many(unsent, deadline)
            except TooManyDescriptors:
                rest = objs[len(objs) - len(unsent) :]
                unsent = [self._without_descriptors(obj, deadline) for obj in rest]
                self._channel.put_many(unsent, deadline)
        except Exception as error:
            vars(error)["sent"] = len(objs) - len(unsent)
            raise

    def get_many(
        self, limit: int = 1024, block: bool = True, timeout: float | None = None
    ) -> list[T]:
        """Waits for one message as `get` does, and returns it with those behind it, as a list.

        Args:
            limit: The most messages to take.
            block: Whether to wait for the first.
            timeout: The most seconds to wait for it, or `None` for no limit.

        Raises:
            DecodeError: Some do not unpickle. The others are in its `items`.
            queue.Empty, ShutDown, ValueError: As for `get`.
        """
        self._check_open()
        if operator.index(limit) < 1:
            raise ValueError(f"limit must be at least 1, not {limit}")
        taken: list[Any] = []
        items: list[T] = []
        errors: list[Exception] = []
        at, tensors = -1, self._tensors
        while True:
            try:
                if not errors:
                    deadline = deadline_of(block, timeout)
                    self._channel.get_objects(taken, limit, deadline)
                    if Message not in map(type, taken):
                        return taken
                for at in range(len(items), len(taken)):
                    got = taken[at]
                    items.append(got if type(got) is not Message else decode(got, tensors))
                if not errors:
                    return items
                break
            except BaseException as error:
                if at < 0 or not isinstance(error, Exception) or is_interrupt(error):
                    interrupts.give_back(self._channel, taken, items, at, error)
                    raise
                errors.append(error)
                del taken[at]
        count = f"{len(errors)} of {len(errors) + len(items)}"
        raise DecodeError(f"{count} messages do not decode: {errors[0]!r}", items) from errors[0]

    def __aiter__(self) -> AsyncIterator[T]:
        """`async for` gives each message, until the queue is shut down and empty."""
        return _Messages(self)

    def fileno(self) -> int:
        """A descriptor that is readable while a message waits, or once the queue is shut down.

        It is for `select`, `poll` and event loops. Do not read it or close it. Another reader may
        take the message first, so follow with a `get` that does not block.
        """
        self._check_open()
        return self._channel.fileno()

    def shutdown(self, immediate: bool = False) -> None:
        """Makes `put` raise `ShutDown` in every process, and `get` too once the queue is empty.

        Args:
            immediate: Whether to throw away the messages that wait.

        >>> queue = pq.Queue()
        >>> queue.put("last")
        >>> queue.shutdown()
        >>> queue.get()
        'last'
        >>> try:
        ...     queue.get()
        ... except pq.ShutDown:
        ...     print("done")
        done
        """
        self._check_open()
        self._channel.shutdown()
        while immediate:
            try:
                self._channel.discard(self._tasks)
            except ShutDown:
                return

    def stats(self) -> Stats:
        """Figures about the queue and its arena. Getting them frees what dead processes held."""
        self._check_open()
        return Stats(*self._channel.stats())

    @property
    def id(self) -> int:
        """The number that stands for this queue in `pq.stats()`, and in errors."""
        self._check_open()
        return self._channel.id()

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError(f"Queue {self!r} is closed")

    def _put_or_stop(self, obj: T) -> None:
        """`None` does not wait for room: a pool that ends puts it with nobody left to read."""
        if obj is None:
            self._has_put = True
            self._channel.put(self._encoder.encode(None), None, True)
        else:
            self._put(obj, None)

    def _end(self, kind: type[Any]) -> Any:
        """The same object for as long as anyone has it, without a cycle that would outlast us."""
        if self._ends is None:
            self._ends = weakref.WeakValueDictionary()
        return self._ends.setdefault(kind, kind(self))

    @property
    def _reader(self) -> Reader:
        reader: Reader = self._end(Reader)
        return reader

    @property
    def _writer(self) -> Writer:
        writer: Writer = self._end(Writer)
        return writer

    @property
    def _rlock(self) -> ReadLock:
        return ReadLock(self)


class _Messages(AsyncIterator[T]):
    """Unlike an asynchronous generator, it goes on after a cancelled or failed step."""

    def __init__(self, queue: BaseQueue[T]) -> None:
        self._queue = queue

    async def __anext__(self) -> T:
        try:
            return await self._queue.get_async()
        except ShutDown:
            raise StopAsyncIteration from None


def checked(tensors: Tensors) -> Tensors:
    if tensors not in ("numpy", "torch"):
        raise ValueError(f'tensors must be "numpy" or "torch", not {tensors!r}')
    return tensors


def channel_of(maxsize: int, capacity_bytes: int | None, name: str | None = None) -> _native.Queue:
    if capacity_bytes is not None and operator.index(capacity_bytes) < 1:
        raise ValueError(f"capacity_bytes must be at least 1 or None, not {capacity_bytes}")
    return _native.Queue(maxsize if maxsize > 0 else None, capacity_bytes, name)
