"""`Executor.map`.

Each item is a job of its own, so a failure, a death or a timeout belongs to that item alone. Tiny
ones are quick because they have no futures, the function is pickled once, and they are sent and
collected many at a time.
"""

from __future__ import annotations

import functools
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import CancelledError
from typing import TYPE_CHECKING, Any

from .._native import Block
from . import failures
from .driver import Driver

if TYPE_CHECKING:
    from .._native import _Incoming

#: A longer pickle of the function lies in a block, rather than being copied into each job.
_INLINE_FUNCTION = 2048
#: A whole window of jobs of this many bytes is no burden.
_SMALL = 4096


class Mapping:
    """The jobs of one map, as the driver sees them. `Results` is what the user holds."""

    def __init__(
        self,
        driver: Driver,
        function: Callable[..., Any],
        inputs: Iterator[tuple[Any, ...]],
        terms: tuple[int, float | None],
        window: int | None,
        is_finite: bool,
    ) -> None:
        self._is_finite = is_finite
        self._driver, self._terms, self._window = driver, terms, window
        self._name = failures.name_of(function)
        # The items are numbered from here. No other job has such a number.
        self.first = (next(driver.numbers) + 1) << 36
        #: The number of the next item to be sent, and of the next result to be given.
        self.sent = self.given = self.first
        #: A large window is topped up only when this result is next, and half of it is free.
        self.top_up_at = 0
        #: `None` once it has ended.
        self.inputs: Iterator[tuple[Any, ...]] | None = inputs
        #: The items that the driver's thread is to send, since no loop may come to ask for them.
        self._left_to_driver: deque[tuple[Any, ...] | BaseException] = deque()
        self.end: int | None = None
        self.outcomes: dict[int, tuple[bool, _Incoming | BaseException]] = {}
        self.keeps_outcomes = True
        #: Held while items are read or sent, since any thread may shut the executor down.
        self._lock = threading.RLock()
        self.tags: dict[int, int] = {}
        #: Released when the outcome that `_awaited` names is there.
        self._arrived, self._awaited = threading.Lock(), -1
        self._function, self._blocks = self._pickled_once(function)

    def _pickled_once(self, function: Any) -> tuple[Any, list[Block]]:
        try:
            message = self._driver.encode(function)
        except Exception:
            return function, []  # Each job will fail with the same error.
        parts, blocks, descriptors = ([message], [], []) if isinstance(message, bytes) else message
        if descriptors:
            return function, []
        data: bytes | None = b"".join(parts)
        if data and len(data) > _INLINE_FUNCTION:
            blocks.append(self._driver.channel.allocate(len(data), None))
            memoryview(blocks[-1])[:], data = data, None
        return (self.first, data, len(blocks)), blocks

    def top_up(self) -> None:
        """Sends items until the window is full."""
        driver = self._driver
        window = self._window or 2 * driver.engine.backlog()
        ahead = self.sent - self.given
        # The engine has a fixed number of slots, which all maps share.
        count = min(window - ahead, driver.engine.room()[1] // 2) or int(ahead == 0)
        with self._lock:
            for _ in range(count):
                if (item := self._next_input()) is None:
                    break
                if not self._send(item) and not self._window:
                    window = 2 * driver.engine.backlog()  # A heavy item makes that smaller.
                    if self.sent - self.given >= window:
                        break
        self.top_up_at = self.sent - window // 2 if window > 32 else 0

    def _next_input(self) -> tuple[Any, ...] | BaseException | None:
        """An exception of the inputs takes its place among the results."""
        if self.inputs is None:
            return None
        try:
            return next(self.inputs)
        except StopIteration:
            self.inputs = None
        except Exception as error:
            self.inputs = None
            return error
        self.end = self.sent + len(self._left_to_driver)
        self._driver.maps.discard(self)
        return None

    def _send(self, item: tuple[Any, ...] | BaseException) -> bool:
        """Returns whether it was a small one."""
        driver, number, is_small = self._driver, self.sent, False
        sent: int | BaseException
        try:
            if isinstance(item, BaseException):
                raise item
            message = driver.encode((self._function, item, None))
            is_small = type(message) is bytes and len(message) < _SMALL
            if self._blocks:
                parts = ([message], [], []) if isinstance(message, bytes) else message
                message = parts[0], parts[1] + self._blocks, parts[2]
            with driver.gate:
                if driver.is_stopped:
                    raise CancelledError("the executor was stopped")
                sent = driver.send(self, number, message, *self._terms)
        except Exception as error:
            sent = error
        self.sent = number + 1
        if not isinstance(sent, int):
            self._finish(number, True, sent)
        elif self.keeps_outcomes:
            self.tags[number] = sent
        return is_small

    def leave_to_driver(self) -> None:
        """Reads all the inputs now, as the standard executor does at once."""
        with self._lock:
            if self.inputs is not None:
                while (item := self._next_input()) is not None:
                    self._left_to_driver.append(item)
                self._driver.hold_back(self)

    def _before_closing(self) -> None:
        # An endless input is fine for a loop that has left it, but cannot be run to its end.
        if self.given == self.first or self._is_finite:
            self.leave_to_driver()
        else:
            self._end_with(RuntimeError("the executor was shut down before the map's inputs ended"))

    def _end_with(self, error: BaseException) -> None:
        """Makes `error` the last outcome, in place of all that has not been sent."""
        with self._lock:
            if self.inputs is not None or self._left_to_driver:
                self.inputs = None
                self._left_to_driver.clear()
                self._send(error)

    def cancel(self) -> None:
        """Sends no more, and takes back what has not started."""
        self._driver.maps.discard(self)
        self._cancel_unsent()
        with self._driver.gate:
            for number, tag in list(self.tags.items()):
                if self._driver.take_back(number, tag, kills=False):
                    self._finish(number, True, CancelledError())

    def wait_for(self, number: int, deadline: float | None) -> None:
        self._arrived.acquire(blocking=False)
        self._awaited = number
        while number not in self.outcomes:
            if not self._arrived.acquire(timeout=_left(deadline)):
                raise TimeoutError("the map's next result did not come in time")

    def _send_next(self) -> bool:
        with self._lock:
            if self._left_to_driver:
                self._send(self._left_to_driver.popleft())
        return bool(self._left_to_driver)

    def _cancel_unsent(self) -> None:
        self._end_with(CancelledError("the map was cancelled"))

    def _describe(self, number: int) -> str:
        return f"item {number - self.first} of the map ({self._name})"

    def _finish(self, number: int, is_failure: bool, message: _Incoming | BaseException) -> None:
        if self.keeps_outcomes:
            self.outcomes[number] = is_failure, message
        if number == self._awaited and self._arrived.locked():
            self._arrived.release()


def _left(deadline: float | None) -> float:
    return -1 if deadline is None else max(deadline - time.monotonic(), 0)


class Results(Iterator[Any]):
    """What `map` returns. Like a generator, it ends after an exception, and can be closed."""

    def __init__(
        self,
        mapping: Mapping,
        executor: object,
        deadline: float | None,
        make_bar: Callable[[], Any] | None,
    ) -> None:
        self._mapping: Mapping | None = mapping
        # An executor that is dropped shuts down, and this may still need it.
        self._executor, self._deadline = executor, deadline
        self._bar = make_bar and make_bar()

    def __next__(self) -> Any:
        if (mapping := self._mapping) is None:
            raise StopIteration
        try:
            number = mapping.given
            if number >= mapping.top_up_at and mapping.inputs is not None:
                mapping.top_up()
            if number not in mapping.outcomes:
                if number == mapping.end:
                    raise StopIteration
                mapping.wait_for(number, self._deadline)
            mapping.given = number + 1
            mapping.tags.pop(number, None)
            is_failure, message = mapping.outcomes.pop(number)
            is_failure, value = failures.outcome_of(message, is_failure)
            if is_failure:
                # It would be taken for the end of the results.
                if isinstance(value, StopIteration):
                    raise RuntimeError("a job raised StopIteration") from value
                raise value
            if self._bar is not None:
                self._bar.update()
            return value
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Cancels the jobs that have not started."""
        mapping, self._mapping, self._executor = self._mapping, None, None
        if mapping is not None:
            mapping.keeps_outcomes = False
            mapping.cancel()
            mapping.outcomes.clear()
        if self._bar is not None:
            self._bar.close()

    def __del__(self) -> None:
        mapping = self._mapping
        if mapping is None or mapping._driver.pid != os.getpid():
            return
        if mapping.given > mapping.first:
            self.close()
        else:
            # Nobody wanted the results, so the jobs were for their effects.
            mapping.keeps_outcomes = False
            mapping.leave_to_driver()


def start(
    executor: object,
    driver: Driver,
    function: Callable[..., Any],
    iterables: tuple[Iterable[Any], ...],
    *,
    terms: tuple[int, float | None],
    timeout: float | None,
    window: int | None,
    progress: bool,
) -> Results:
    deadline = None if timeout is None else time.monotonic() + timeout
    lengths = [len(it) for it in iterables if isinstance(it, Sized)]
    make_bar = None
    if progress:
        from tqdm.auto import tqdm

        is_known = len(lengths) == len(iterables)
        make_bar = functools.partial(tqdm, total=min(lengths, default=0) if is_known else None)
    mapping = Mapping(driver, function, zip(*iterables, strict=False), terms, window, bool(lengths))

    driver.maps.add(mapping)
    try:
        mapping.top_up()
    except BaseException:
        mapping.cancel()
        raise
    return Results(mapping, executor, deadline, make_bar)
