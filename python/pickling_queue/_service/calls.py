"""The futures of a service's calls, and waiting for them on a thread or in a task."""

from __future__ import annotations

import contextlib
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeAlias

from .._native import Message
from .._pool.future import Future
from .batching import BatchRule
from .callers import has_ended, this_caller
from .credit import AHEAD, Credit

if TYPE_CHECKING:
    from .host import Host

#: Has its argument called once, on any thread, when there is news.
Listen: TypeAlias = Callable[[Callable[..., object]], object]

#: The seconds until a wait is looked into, and the same if a stream's task is known to have ended.
_LOOK_EVERY, _SOON = 0.5, 0.02
#: The caller's latest stream, which may not have a worker yet.
_latest_opened: ContextVar[weakref.ref[StreamCall]] = ContextVar("pq stream")


class Call(Future[Any]):
    _dispatcher: Host | None
    #: It is set for a call of a batched method.
    rule: BatchRule | None = None

    def _describe(self, number: int) -> str:
        return f"call {number} ({self._function})"

    def result(self, timeout: float | None = None) -> Any:
        if timeout is None and self._patience():
            self._wait(self.add_done_callback)
        try:
            return super().result(timeout)
        finally:
            del self  # The exception's traceback would tie it in a cycle.

    def _wait(self, listen: Listen) -> None:
        (gate := threading.Lock()).acquire()
        listen(lambda *_: gate.release())
        while not gate.acquire(timeout=self._patience() or -1):
            self._check_for_deadlock()

    async def _wait_async(self, listen: Listen) -> None:
        import asyncio

        loop, event = asyncio.get_running_loop(), asyncio.Event()

        def wake(*_: object) -> None:
            with contextlib.suppress(RuntimeError):  # The loop has been closed.
                loop.call_soon_threadsafe(event.set)

        listen(wake)
        while not event.is_set() and (patience := self._patience()):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(patience):
                    await event.wait()
            self._check_for_deadlock()
        await event.wait()

    def _streams_in_the_way(self) -> list[StreamCall]:
        """The caller's own, if they have all the workers."""
        if (host := self._dispatcher) is None or not host.streams.calls:
            return []
        own = [it for it in host.streams.owned_by(this_caller()) if it is not self]
        return own if len(own) >= host.workers else []

    def _patience(self) -> float | None:
        """`None` if no stream of the caller's can come to be in the way."""
        latest = (reference := _latest_opened.get(None)) and reference()
        return _LOOK_EVERY if (latest and not latest.done()) or self._streams_in_the_way() else None

    def _check_for_deadlock(self) -> None:
        streams = self._streams_in_the_way()
        if streams and all(it.is_full() for it in streams):
            raise RuntimeError(
                f"{self._describe(self._number)} cannot start, since every worker has a stream "
                "that this same caller has open; finish or close that first, or add a worker"
            )


class StreamCall(Call):
    """Its result says only that the generator has ended, after all its items have come."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._function, self.credit = name, Credit()
        self.items: deque[Message | BaseException] = deque()
        #: Who has last asked for an item.
        self.reader: object = None
        #: Who has opened it, until another reads it. After that, anyone may read the next item.
        self.owner = this_caller()
        _latest_opened.set(weakref.ref(self))
        #: When its latest item came, and how often garbage has been collected for its sake.
        self._latest, self.collections = 0.0, 0
        self._wakers: list[Callable[[], object]] = []

    def note_reader(self) -> None:
        self.reader = this_caller()
        if self.reader != self.owner:
            self.owner = None

    def is_full(self) -> bool:
        return len(self.items) >= AHEAD

    def may_be_dropped(self) -> bool:
        """For a full one. A slow reader is suspected less and less often."""
        patience = _SOON if has_ended(self.reader) else _LOOK_EVERY
        return bool(time.monotonic() >= self._latest + patience * 4**self.collections)

    def next_look(self) -> float:
        now = time.monotonic()
        return now + max((now - self._latest) / 2, _SOON)

    def has_news(self) -> bool:
        return bool(self.items) or self.done()

    def listen(self, waker: Callable[[], object]) -> None:
        self._wakers.append(waker)
        if self.has_news():
            self._wake()

    def add_item(self, message: Message | BaseException) -> None:
        self.items.append(message)
        self._latest = time.monotonic()
        if self.credit.has_left():
            self.items.clear()
        self._wake()

    def _finish(self, number: int, message: Message | BaseException) -> None:
        if (host := self._dispatcher) is not None:
            host.streams.calls.discard(self)
        super()._finish(number, message)
        self._wake()

    def _wake(self) -> None:
        # Another thread may take the last one.
        with contextlib.suppress(IndexError):
            while self._wakers:
                self._wakers.pop()()
