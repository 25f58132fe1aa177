"""One submitted job."""

from __future__ import annotations

import threading
from concurrent import futures
from typing import Any, TypeVar

from .._native import Message
from .._private.stdlib import RLock
from .._workers import failures
from .._workers.dispatcher import Dispatcher
from .._workers.driver import Job

T = TypeVar("T")


class _Condition(RLock):  # type: ignore[misc]
    """A `threading.Condition` that is its own lock.

    The standard one is eight objects. With thousands of futures, making those and running the
    garbage collector over them is most of what a tiny job costs.
    """

    __slots__ = ("_waiters",)
    _waiters: list[object]

    wait, notify = threading.Condition.wait, threading.Condition.notify

    def notify_all(self) -> None:
        if self._waiters:
            self.notify(len(self._waiters))


class Future(futures.Future[T]):
    """What `Executor.submit` returns: a `concurrent.futures.Future` whose job can also be killed.

    >>> import time
    >>> with pq.Executor(1) as pool:
    ...     future = pool.submit(time.sleep, 3600)
    ...     future.kill(), future.cancelled()
    (True, True)
    """

    __module__ = "pickling_queue"

    #: The dispatcher and the job are set until the future is done.
    _dispatcher: Dispatcher | None = None
    _job: Job | None = None
    _function = ""
    _tries = 0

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
        dispatcher, job = self._dispatcher, self._job
        if dispatcher is None or job is None or job.tag is None:
            return False
        return dispatcher.engine.has_started(job.tag)

    @property
    def tries(self) -> int:
        """How often the job was started, once it is done. Only `retries` makes that more than 1."""
        return self._tries

    def result(self, timeout: float | None = None) -> T:
        """The job's result, after at most `timeout` seconds. Raises what the job raised."""
        # The state is the last thing that is set, so this needs no lock.
        if self._state == "FINISHED" and self._exception is None:
            return self._result  # type: ignore[return-value]
        try:
            result = super().result(timeout)
            # The standard future takes a falsy exception for none.
            if self._exception is not None:
                raise self._exception
            return result
        finally:
            del self  # The exception's traceback would tie it in a cycle.

    def _take_back(self, kills: bool) -> bool:
        dispatcher, job = self._dispatcher, self._job
        if dispatcher is not None and job is not None:
            dispatcher.check_owner()
            was_running = kills and self.running()
            if dispatcher.cancel(job, kills):
                self._end(last_try=was_running)
                self._set_cancelled()
        return self.cancelled()

    def _end(self, last_try: bool) -> None:
        """Lets go of the job. `last_try` is whether it had one that did not end in a death."""
        self._tries = last_try + (self._job.deaths if self._job else 0)
        self._dispatcher = self._job = None

    def _set_cancelled(self) -> None:
        super().cancel()
        self.set_running_or_notify_cancel()

    def _describe(self, number: int) -> str:
        return f"job {number} ({self._function})"

    def _finish(self, number: int, is_failure: bool, message: Message | BaseException) -> None:
        if (
            type(message) is Message
            and not is_failure
            and (result := message.try_decode()) is not message
        ):
            self._end(last_try=True)
            return self.set_result(result)
        self._end(last_try=not isinstance(message, BaseException) or type(message) is TimeoutError)
        if isinstance(message, futures.CancelledError):
            return self._set_cancelled()
        is_failure, value = failures.outcome_of(message, is_failure)
        return self.set_exception(value) if is_failure else self.set_result(value)
