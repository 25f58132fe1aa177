"""Putting and getting objects on a native channel. A queue does both, and a subscriber one."""

from __future__ import annotations

import dataclasses
import pickle
import queue
from multiprocessing import context, reduction
from typing import Any, ClassVar, Generic, TypeVar

from .. import _native
from .._adapters import MessageWriter, Tensors
from .._errors import DecodeError, ShutDown, TooManyDescriptors
from .._native import Message, Pause, Unsent
from .._pickling import descriptors, main_module
from .._pickling.decoder import decode
from .._pickling.encoder import Encoder, dumps, encoder_for
from .._pickling.options import EncoderOptions
from .._pickling.placements import Channel, OnChannel
from .._pickling.reducers import Reducer, Reducers, Table
from .._private import stdlib
from .._signals import is_interrupt
from . import interrupts
from .deadline import deadline_of
from .pauses import YIELD, Pauses

T = TypeVar("T")

_NOTHING: Any = object()

#: If unpickling raised one of these, a loop would take it to mean that there was no message.
_MEAN_NO_MESSAGE = (queue.Empty, ShutDown, StopIteration, StopAsyncIteration)


class End:
    def _open_end(self, channel: Any, tensors: Tensors) -> None:
        self._channel, self._tensors = channel, tensors
        self._closed, self._pauses = False, Pauses()

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError("this broadcast or subscriber is closed")


class Getter(End, Generic[T]):
    _channel: _native.Queue | _native.Subscriber

    def _open_end(self, channel: Any, tensors: Tensors) -> None:
        super()._open_end(channel, tensors)
        if tensors == "torch":
            channel.want_torch()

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
        An exception that would pass for a timeout or for the end becomes a `DecodeError`.
        """
        if self._closed:
            self._check_open()
        deadline = None if block and timeout is None else deadline_of(block, timeout)
        got: Any = _NOTHING
        try:
            # A subscript, since a handler may raise as a call returns, and the result be lost.
            got = self._channel[deadline]
            if type(got) is not Message:
                return got  # type: ignore[no-any-return]
            obj: T = decode(got, self._tensors)
            return obj
        except BaseException as error:
            taken = [] if got is _NOTHING else [got]
            del got  # The traceback would keep its blocks alive.
            self._after_error(taken, error)
            raise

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
        pauses = self._pauses
        pauses.until_look -= 1
        if pauses.until_look <= 0 and pauses.is_turn_over():
            await pauses.wait(YIELD)
        if self._closed:
            self._check_open()
        got: Any = YIELD
        try:
            if pauses.lines and pauses.has_line(puts=False):
                got = await pauses.repeat(self._attempt_get, None, puts=False)
            elif type(got := self._channel[...]) is Pause:
                got = await pauses.repeat(self._attempt_get, got, puts=False)
            obj: T = got if type(got) is not Message else decode(got, self._tensors)
            return obj
        except BaseException as error:
            taken = [] if type(got) is Pause else [got]
            del got  # The traceback would keep its blocks alive.
            self._after_error(taken, error)
            raise

    def _attempt_get(self) -> Any:
        self._check_open()
        return self._channel[...]

    def _after_error(self, taken: list[Any], error: BaseException) -> None:
        has_taken = bool(taken)
        interrupts.give_back(self._channel, taken, [], 0, error)
        if has_taken and isinstance(error, _MEAN_NO_MESSAGE) and not is_interrupt(error):
            raise DecodeError(f"a message does not decode: {error!r}") from error


class Putter(End, Generic[T]):
    """An end that can be passed to another process."""

    _channel: Channel
    _channel_type: ClassVar[type[Channel]]

    def _open(self, channel: Any, reducers: Reducers, tensors: Tensors = "numpy") -> None:
        self._open_end(channel, tensors)
        self._encoder = encoder_for(channel, EncoderOptions(reducers=reducers))
        self._has_put = False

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
        self._encoder.options.reducers.register(kind, reducer)

    def _put(self, obj: T, deadline: float | None) -> None:
        self._has_put = True
        if not self._encoder.native.put(obj, deadline):
            self._put_declined(obj, deadline)

    def _put_declined(self, obj: T, deadline: float | None) -> None:
        message = self._encoder.encode_declined(obj, deadline)
        try:
            self._channel.put(message, deadline)
        except TooManyDescriptors:
            self._channel.put(self._without_descriptors(obj, deadline), deadline)

    def _without_descriptors(self, obj: T, deadline: float | None) -> Message:
        """A message whose reader fetches its descriptors from this process."""
        encoder = Encoder(self._encoder.options, lambda: OnChannel(self._channel, attaches=False))
        return encoder.encode(obj, deadline)

    async def put_async(self, obj: T) -> None:
        """Like `put` of `obj`, for a task of an event loop. It uses no thread.

        If it is cancelled while it waits for room, it has sent nothing.
        """
        self._check_open()
        self._has_put, message = True, self._encoder.encode(obj)
        try:
            await self._send_async(self._channel.begin_put(message))
        except TooManyDescriptors:
            await self._send_async(self._channel.begin_put(self._without_descriptors(obj, None)))

    async def _send_async(self, unsent: Unsent) -> None:
        def attempt() -> Pause | None:
            self._check_open()
            return unsent.attempt_put()

        pauses = self._pauses
        pause: Pause | None = None
        if not (pauses.lines and pauses.has_line(puts=True)):
            pauses.until_look -= 1
            if pauses.until_look <= 0 and pauses.is_turn_over():
                pause = YIELD
            elif (pause := unsent.attempt_put()) is None:
                return
        await pauses.repeat(attempt, pause, puts=True)

    def _expect_spawned_peers(self) -> None:
        """Such peers lack what a `__main__` with no file defines, so that must go by value."""
        if not main_module.is_importable():
            self._send_main_by_value()

    def _send_main_by_value(self) -> None:
        options = dataclasses.replace(self._encoder.options, sends_main=True)
        self._encoder = encoder_for(self._channel, options)

    def __getstate__(self) -> tuple[Any, ...]:
        context.assert_spawning(self)
        self._check_open()
        # A message is encoded with a stand-in for the process that is being started.
        if not isinstance(context.get_spawning_popen(), descriptors.Attacher):
            self._expect_spawned_peers()
        handles, options = list(map(reduction.DupFd, self._channel.lend())), self._encoder.options
        # The pickler at work may be the standard one, which takes no lambda.
        reducers = dumps(options.reducers) if options.reducers else None
        return handles, reducers, self._tensors, options.sends_main

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        handles, reducers, tensors, sends_main = state
        channel = self._channel_type.attach(descriptors.claim(handles))
        if stdlib.is_being_unpickled():
            channel.adopt_arena()
        self._open(channel, pickle.loads(reducers) if reducers else Reducers(), tensors)
        if sends_main:
            self._send_main_by_value()

    def _reduce_in_message(self, writer: MessageWriter) -> Any:
        return writer.placement.attach(lambda: self.__reduce_ex__(5))
