"""One submitted job."""

from __future__ import annotations

import _thread
import threading
from concurrent import futures
from typing import TYPE_CHECKING, Any, TypeVar

from . import failures
from .driver import Driver

if TYPE_CHECKING:
    from .._native import _Incoming

T = TypeVar("T")


class _Condition(_thread.RLock):  # type: ignore[misc]
    """A `threading.Condition` that is its own lock.

    The standard one is eight objects. With thousands of futures, making those and running the
    garbage collector over them is most of what a tiny job costs.
    """

    __slots__ = ("_waiters",)
    _waiters: list[object]

    wait, notify = threading.Condition.wait, threading.Condition.notify

    def notify_all(self) -> None:
        if self._waiters:
            self.notify(len(self._waiters))  # type: ignore[misc]


class Future(futures.Future[T]):
    """What `Executor.submit` returns: a `concurrent.futures.Future` whose job can also be killed.

    >>> import time
    >>> with pq.Executor(1) as pool:
    ...     future = pool.submit(time.sleep, 3600)
    ...     future.kill(), future.cancelled()
    (True, True)
    """

    __module__ = "pickling_queue"

    #: Until it is done.
    _driver: Driver | None = None
    #: The call, the retries and the timeout, until it is sent.
    _unsent: tuple[tuple[Any, ...], int, float | None] | None = None
    _tag: int | None = None
    _number = 0
    _function = ""

    def __init__(self) -> None:
        # What the standard future sets, but for the kind of its condition.
        condition: Any = _Condition()
        condition._waiters, self._condition, self._state = [], condition, "PENDING"
        self._result = self._exception = None
        self._waiters, self._done_callbacks = [], []  # type: ignore[var-annotated]

    def cancel(self) -> bool:
        """Cancels the job unless a worker has started it. Returns whether it is cancelled."""
        return self._take_back(kills=False)

    def kill(self) -> bool:
        """Cancels the job unless it is done. Returns whether it is cancelled.

        If it is running, its worker is killed, with the programs that it has started, and replaced.
        """
        return self._take_back(kills=True)

    def running(self) -> bool:
        """Whether a worker has started the job, and it is not done."""
        driver, tag = self._driver, self._tag
        return driver is not None and tag is not None and driver.engine.has_started(tag)

    def _take_back(self, kills: bool) -> bool:
        if (driver := self._driver) is not None:
            driver.check_owner()
            with driver.gate:
                was_unsent, self._unsent = self._unsent is not None, None
                tag = self._tag
                is_taken = was_unsent or (
                    tag is not None and driver.take_back(self._number, tag, kills)
                )
            if is_taken:
                self._set_cancelled()
        return self.cancelled()

    def _set_cancelled(self) -> None:
        self._driver = None
        super().cancel()
        self.set_running_or_notify_cancel()

    def _send_next(self) -> bool:
        if (driver := self._driver) is None:
            return False
        sent: int | BaseException
        with driver.gate:
            if self._unsent is None:
                return False
            call, retries, timeout = self._unsent
            try:
                sent = driver.send(self, self._number, driver.encode(call), retries, timeout)
            except (Exception, SystemExit) as error:
                sent = error
            self._unsent = None
            if isinstance(sent, int):
                self._tag = sent
                return False
        self._finish(self._number, True, sent)
        return False

    def _cancel_unsent(self) -> None:
        if self._unsent is not None:
            self._take_back(kills=False)

    def _describe(self, number: int) -> str:
        return f"job {number} ({self._function})"

    def _finish(self, number: int, is_failure: bool, message: _Incoming | BaseException) -> None:
        self._driver = None
        if isinstance(message, futures.CancelledError):
            return self._set_cancelled()
        try:
            is_failure, value = failures.outcome_of(message, is_failure)
        except (
            KeyboardInterrupt
        ) as error:  # From the result's own code: this thread gets no signals.
            is_failure, value = True, error
        return self.set_exception(value) if is_failure else self.set_result(value)
