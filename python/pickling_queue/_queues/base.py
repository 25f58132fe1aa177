"""What all three queues have in common."""

from __future__ import annotations

import multiprocessing
import operator
import weakref
from collections.abc import AsyncIterator, Iterable
from multiprocessing import context, reduction
from pickle import loads
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from .._adapters import Tensors
from .._errors import DecodeError, ShutDown, TooManyDescriptors
from .._native import Channel, Tasks, Unsent, attempt_get
from .._pickling import descriptors, main_module
from .._pickling.decoder import decode
from .._pickling.encoder import Encoder
from .._pickling.reducers import Reducer, Reducers, Table
from .._signals import is_interrupt
from .._stored import stored
from . import interrupts
from .deadline import deadline_of
from .leaving import leave_at_exit
from .pauses import Pauses
from .stdlib import Reader, ReadLock, Writer

if TYPE_CHECKING:
    from .._native import _Awaited, _Incoming, _Outgoing

T = TypeVar("T")


@stored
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


@stored
class BaseQueue(Generic[T]):
    """The base of `Queue`, `JoinableQueue` and `SimpleQueue`."""

    _is_broadcast = False

    def _open(self, channel: Channel, reducers: Reducers, tensors: Tensors = "numpy") -> None:
        self._channel, self._reducers, self._tensors = channel, reducers, tensors
        self._closed = False
        self._has_put = False
        self._sends_main = False
        self._tasks: Tasks | None = None
        # One encoder for each put that is under way, on other threads or further up this one.
        self._spare: list[Encoder] = []
        self._ends: weakref.WeakValueDictionary[type, Any] | None = None
        # The threads that have asked for the descriptor, with the writers that had died by then.
        self._watchers: dict[int, int] = {}
        self._pauses = Pauses()
        self._is_read_locked = False
        self._reserved: list[_Incoming] = []
        leave_at_exit(self)

    def _create(self, channel: Channel, ctx: Any, table: Table | None) -> None:
        self._open(channel, Reducers(table, getattr(ctx, "_reducers", None)))
        if getattr(ctx, "_name", "fork") != "fork":
            self._expect_spawned_peers()

    def register(self, kind: type | str, reducer: Reducer) -> None:
        """Sets how this queue pickles objects of exactly one type.

        This affects the puts of this process, and of those that it passes the queue to afterwards.

        Args:
            kind: The type, or its full name. A name such as `"pandas.DataFrame"` imports nothing.
            reducer: A function of the object that returns what `__reduce__` would.

        Raises:
            TypeError: `reducer` is not callable, or pickle writes `kind` itself, as it does `list`.
            ValueError: `kind` is a string, but not a full name.

        >>> queue = pq.Queue()
        >>> queue.register(range, lambda numbers: (list, (tuple(numbers),)))
        >>> queue.put(range(3))
        >>> queue.get()
        [0, 1, 2]
        """
        self._reducers.register(kind, reducer)

    def get(self, block: bool = True, timeout: float | None = None) -> T:
        """Removes the oldest message, and returns it.

        Args:
            block: Whether to wait for one.
            timeout: The most seconds to wait, or `None` for no limit.

        Raises:
            queue.Empty: None came in time. It is a `Busy` if one is there, behind a held lock.
            ShutDown: The queue is empty, and has been shut down.
            ValueError: This process has closed the queue.

        Whatever unpickling raises comes through too. That message is gone, and the queue goes on.
        """
        if self._closed:
            self._check_open()
        deadline = None if block and timeout is None else deadline_of(block, timeout)
        taken: list[_Incoming] = []
        at = -1
        try:
            self._channel.get(taken, 1, deadline)
            message, at = taken[0], 0
            obj: T = loads(message) if type(message) is bytes else decode(message, self._tensors)
            return obj
        except BaseException as error:
            interrupts.give_back(self._channel, taken, [], at, error)
            raise

    get.__qualname__ = "Queue.get"  # The name that released pickles and digests have for it.

    #: For `_reader.recv`, which must not go through a subclass's `get`.
    _get = get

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
        objs, deadline, encoder = list(objs), deadline_of(block, timeout), self._new_encoder()
        unsent = [encoder.encode(obj, deadline) for obj in objs]
        try:
            try:
                self._channel.put_many(unsent, deadline)
            except TooManyDescriptors:
                encoder.attaches = False
                rest = objs[len(objs) - len(unsent) :]
                unsent = [encoder.encode(obj, deadline) for obj in rest]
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
        taken: list[_Incoming] = []
        items: list[T] = []
        errors: list[Exception] = []
        at, tensors = -1, self._tensors
        while True:
            try:
                if not errors:
                    self._channel.get(taken, limit, deadline_of(block, timeout))
                for at in range(len(items), len(taken)):
                    one = taken[at]
                    items.append(loads(one) if type(one) is bytes else decode(one, tensors))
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

    async def get_async(self) -> T:
        """Like `get`, for a task of an event loop. It uses no thread.

        If it is cancelled, as by `asyncio.timeout`, it has taken no message.

        >>> import asyncio
        >>> async def echo(queue):
        ...     await queue.put_async("hello")
        ...     return await queue.get_async()
        >>> asyncio.run(echo(pq.Queue()))
        'hello'
        """
        pauses, got = self._pauses, list[T]()
        if pauses.is_turn_over():
            await pauses.wait()
        awaited = None if pauses.has_line(puts=False) else self._attempt_get(got)
        if not got:
            await pauses.repeat(lambda: self._attempt_get(got), awaited, puts=False)
        return got[0]

    def _attempt_get(self, got: list[T]) -> _Awaited | None:
        if self._closed:
            self._check_open()
        taken: list[_Incoming] = []
        at = -1
        try:
            if (awaited := attempt_get(self._channel, taken)) is None:
                message, at = taken[0], 0
                got.append(
                    loads(message) if type(message) is bytes else decode(message, self._tensors)
                )
            return awaited
        except BaseException as error:
            interrupts.give_back(self._channel, taken, got, at, error)
            raise

    async def put_async(self, obj: T) -> None:
        """Like `put` of `obj`, for a task of an event loop. It uses no thread.

        If it is cancelled while it waits for room, it has sent nothing.
        """
        self._check_open()
        encoder = self._spare.pop() if self._spare else self._new_encoder()
        self._has_put, message = True, encoder.encode(obj, None)
        self._spare.append(encoder)
        try:
            await self._send_async(Unsent(self._channel, message))
        except TooManyDescriptors:
            await self._send_async(Unsent(self._channel, self._without_descriptors(obj, None)))

    async def _send_async(self, unsent: Unsent) -> None:
        def attempt() -> _Awaited | None:
            self._check_open()
            return unsent.attempt_put()

        pauses = self._pauses
        awaited: _Awaited | None = None
        if not pauses.has_line(puts=True):
            if pauses.is_turn_over():
                awaited = (), 0
            elif (awaited := unsent.attempt_put()) is None:
                return
        await pauses.repeat(attempt, awaited, puts=True)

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

    def _expect_spawned_peers(self) -> None:
        """They lack what a `__main__` with no file defines, so from now on that goes by value."""
        if not self._sends_main and not main_module.is_importable():
            self._sends_main, self._spare = True, []

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError(f"Queue {self!r} is closed")

    def _new_encoder(self) -> Encoder:
        encoder = Encoder(self._channel, self._reducers)
        encoder.sends_main = self._sends_main
        return encoder

    def _put(self, obj: T, deadline: float | None, urgent: bool) -> None:
        try:
            encoder = self._spare.pop()
        except IndexError:
            encoder = self._new_encoder()
        self._has_put, message = True, encoder.encode(obj, deadline)
        # Only an encoder that has got to the end is sure to hold nothing of its message.
        self._spare.append(encoder)
        try:
            self._channel.put(message, deadline, urgent)
        except TooManyDescriptors:
            self._channel.put(self._without_descriptors(obj, deadline), deadline)

    def _without_descriptors(self, obj: T, deadline: float | None) -> _Outgoing:
        """A message whose reader fetches them from this process."""
        encoder = self._new_encoder()
        encoder.attaches = False
        return encoder.encode(obj, deadline)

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

    def __getstate__(self) -> tuple[Any, ...]:
        context.assert_spawning(self)
        self._check_open()
        # A message is encoded with a stand-in for the process that is being started.
        if not isinstance(context.get_spawning_popen(), descriptors.Sender):
            self._expect_spawned_peers()
        handles = [reduction.DupFd(fd) for fd in self._channel.lend()]
        # The pickler at work may be the standard one, which takes no lambda.
        reducers = Encoder(None, Reducers()).dumps(self._reducers) if self._reducers else None
        return handles, reducers, self._tensors, self._sends_main

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        handles, reducers, tensors, sends_main = state
        channel = Channel.attach(descriptors.claim(handles), is_broadcast=self._is_broadcast)
        if getattr(multiprocessing.current_process(), "_inheriting", False):
            channel.adopt_arena()
        self._open(channel, loads(reducers) if reducers else Reducers(), tensors)
        self._sends_main = sends_main

    def _reduce_in_message(self, encoder: Encoder) -> Any:
        return encoder.attaching(lambda: self.__reduce_ex__(5))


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


def channel_of(maxsize: int, capacity_bytes: int | None, name: str | None = None) -> Channel:
    if capacity_bytes is not None and operator.index(capacity_bytes) < 1:
        raise ValueError(f"capacity_bytes must be at least 1 or None, not {capacity_bytes}")
    return Channel(maxsize if maxsize > 0 else None, capacity_bytes, name)
