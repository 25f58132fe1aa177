"""The futures of a service's calls, and the stream that reads one of them."""

from __future__ import annotations

import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar

from .._native import Message
from .._pool.future import Future
from .._workers import failures
from .batching import BatchRule
from .credit import Credit

T = TypeVar("T")

_END: Any = object()


class Call(Future[Any]):
    def __init__(self, name: str, rule: BatchRule | None = None) -> None:
        super().__init__()
        self._function, self.rule = name, rule

    def _describe(self, number: int) -> str:
        return f"call {number} ({self._function})"


class StreamCall(Call):
    """Its result says only that the generator has ended, after all its items have come."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.credit = Credit()
        self.items: deque[Message | BaseException] = deque()
        #: Each is called once, at the next item or at the end.
        self.wakers: list[Callable[[], object]] = []

    def add_item(self, message: Message | BaseException) -> None:
        self.items.append(message)
        if self.credit.has_left():
            self.items.clear()
        self._wake()

    def _finish(self, number: int, message: Message | BaseException) -> None:
        super()._finish(number, message)
        self._wake()

    def _wake(self) -> None:
        while self.wakers:
            self.wakers.pop()()


def waker_for_task() -> tuple[Callable[..., None], Any]:
    """A function for any thread, and an `asyncio.Event` of the running loop that it sets."""
    import asyncio  # It takes a while, and many programs never need it.

    loop, event = asyncio.get_running_loop(), asyncio.Event()

    def wake(*_: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has been closed.
            loop.call_soon_threadsafe(event.set)

    return wake, event


class Stream(Generic[T]):
    """What `Service.stream` returns: a generator's items, for `for` or `async for`.

    Closing it, leaving its `with` block or dropping it stops the generator at its next `yield`.
    It keeps its `service` from being dropped, and reads the items of one `call`.

    >>> import itertools
    >>> with pq.Service(itertools.count) as numbers, numbers.stream("__iter__") as stream:
    ...     next(stream), next(stream)
    (0, 1)
    """

    __module__ = "pickling_queue"

    def __init__(self, call: StreamCall, service: object) -> None:
        self._call, self._service, self._pid = call, service, os.getpid()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        while not self._is_ready():
            (gate := threading.Lock()).acquire()
            if self._wakes(gate.release):
                gate.acquire()
        if (item := self._take()) is _END:
            raise StopIteration
        return item

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        while not self._is_ready():
            wake, event = waker_for_task()
            if self._wakes(wake):
                await event.wait()
        if (item := self._take()) is _END:
            raise StopAsyncIteration
        return item

    def _is_ready(self) -> bool:
        if self._pid != os.getpid():
            raise RuntimeError("a stream can be read only by the process that started it")
        if self._call.credit.has_left():
            raise ValueError("this stream has been closed, or has lost an item to an exception")
        return bool(self._call.items) or self._call.done()

    def _wakes(self, waker: Callable[[], object]) -> bool:
        """Returns whether it is to be waited for."""
        self._call.wakers.append(waker)
        return not self._is_ready()

    def _take(self) -> T:
        try:
            if self._call.items:
                return self._take_item()
            self._call.result()
            return _END  # type: ignore[no-any-return]
        except (StopIteration, StopAsyncIteration) as error:
            # In the loop, it would pass for the stream's end.
            raise RuntimeError(f"the stream raised {type(error).__name__}") from error

    def _take_item(self) -> T:
        try:
            is_failure, item = failures.outcome_of(self._call.items.popleft())
            if is_failure:
                raise item
            self._call.credit.take_one()
            return item  # type: ignore[no-any-return]
        except BaseException:
            self.close()  # Going on would hide the gap.
            raise

    def close(self) -> None:
        """Stops the generator, or keeps it from starting. It does not wait for that."""
        # It takes no lock, since the collector may call it at any point.
        if self._pid == os.getpid():
            self._call.credit.leave()
            self._call.items.clear()

    __del__ = close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
