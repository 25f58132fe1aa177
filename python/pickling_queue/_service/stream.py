"""Reading the items of a generator that runs in a worker."""

from __future__ import annotations

import os
from typing import Any, Generic, Self, TypeVar

from .._workers import failures
from .calls import StreamCall

T = TypeVar("T")

_END: Any = object()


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

    _pid, _why_closed = 0, "has been closed"

    def __init__(self, call: StreamCall, service: object) -> None:
        self._call, self._service, self._pid = call, service, os.getpid()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        self._call.note_reader()
        while not self._is_ready():
            self._call._wait(self._call.listen)
        if (item := self._take()) is _END:
            raise StopIteration
        return item

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        self._call.note_reader()
        while not self._is_ready():
            await self._call._wait_async(self._call.listen)
        if (item := self._take()) is _END:
            raise StopAsyncIteration
        return item

    def _is_ready(self) -> bool:
        if self._pid != os.getpid():
            raise RuntimeError("a stream can be read only by the process that started it")
        if self._call.credit.has_left():
            raise ValueError(f"this stream {self._why_closed}")
        return self._call.has_news()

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
            self._why_closed = "has lost an item to an exception"
            self.close()  # Going on would hide the gap.
            raise

    def close(self) -> None:
        """Stops the generator, or keeps it from starting. It does not wait for that."""
        # It takes no lock, since the collector may call it at any point.
        if self._pid == os.getpid():
            self._call.credit.leave()
            self._call.items.clear()
            self._call.reader = self._call.owner = None

    __del__ = close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def aclose(self) -> None:
        """`close`, for code that expects an asynchronous generator."""
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()
