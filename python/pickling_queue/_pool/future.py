"""One submitted job."""

from __future__ import annotations

import os
import threading
from concurrent import futures
from typing import Any, TypeVar

from .._native import Message
from .._private.stdlib import RLock, is_held_by_this_thread
from .._workers import failures
from .._workers.dispatcher import Dispatcher
from .._workers.driver import Death

T = TypeVar("T")


class _Condition(RLock):  # type: ignore[misc]
    """A `threading.Condition` that is its own lock. The standard one is eight objects."""

    __slots__ = ("_waiters",)

    def __init__(self) -> None:
        self._waiters: list[object] = []

    wait, notify = threading.Condition.wait, threading.Condition.notify

    # Only `wait` and `as_completed` call these two. If Ctrl-C cuts those short, their thread keeps
    # the locks, which would stop the dispatcher for good.

    def acquire(self) -> None:
        _held.conditions.add(self)
        if not is_held_by_this_thread(self):
            super().acquire()

    def release(self) -> None:
        if is_held_by_this_thread(self):
            super().release()
        _held.conditions.discard(self)

    def notify_all(self) -> None:
        if self._waiters:
            self.notify(len(self._waiters))


class _Held(threading.local):
    def __init__(self) -> None:
        self.conditions: set[_Condition] = set()


_held = _Held()


def release_forgotten_locks() -> None:
    """For a thread that is about to wait for the dispatcher."""
    for condition in list(_held.conditions):
        condition.release()


def _renew_lock() -> None:
    global _watching
    _watching = threading.RLock()


#: Held while a future gets its condition, and while one that has none gets its result.
_watching = threading.RLock()
os.register_at_fork(after_in_child=_renew_lock)


class Future(futures.Future[T]):
    """What `Executor.submit` returns: a `concurrent.futures.Future` whose job can also be killed.

    >>> import time
    >>> with pq.Executor(1) as pool:
    ...     future = pool.submit(time.sleep, 3600)
    ...     future.kill(), future.cancelled()
    (True, True)
    """

    __module__ = "pickling_queue"

    _was_killed_running = False

    def __init__(self) -> None:
        # The standard future's condition and lists, and running the garbage collector over them,
        # would be most of what a tiny job costs. So only a future that is watched has them.
        self._own_condition: _Condition | None = None
        self._state, self._result, self._exception = "PENDING", None, None
        #: It is set until the future is done.
        self._dispatcher: Dispatcher | None = None
        self._number, self._function, self._deaths = 0, "", 0
        #: Whether it has had a try that did not end in a death.
        self._had_last_try = True

    @property
    def _condition(self) -> Any:  # type: ignore[override]
        if self._own_condition is None:
            new: Any = _Condition(), [], []
            with _watching:
                if self._own_condition is None:
                    condition, self._waiters, self._done_callbacks = new
                    self._own_condition = condition
        return self._own_condition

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
        dispatcher = self._dispatcher
        return dispatcher is not None and dispatcher.has_started(self._number)

    @property
    def tries(self) -> int:
        """How often the job was started, once it is done. Only `retries` makes that more than 1."""
        return 0 if self._dispatcher else self._deaths + self._had_last_try

    def result(self, timeout: float | None = None) -> T:
        """The job's result, after at most `timeout` seconds. Raises what the job raised."""
        # The state is the last thing that is set, so this needs no lock.
        if self._state == "FINISHED" and self._exception is None:
            return self._result  # type: ignore[return-value]
        release_forgotten_locks()
        try:
            result = super().result(timeout)
            # The standard future takes a falsy exception for none.
            if self._exception is not None:
                raise self._exception
            return result
        finally:
            del self  # The exception's traceback would tie it in a cycle.

    def _take_back(self, kills: bool) -> bool:
        if (dispatcher := self._dispatcher) is not None:
            dispatcher.check_owner()
            self._was_killed_running = kills and self.running()
            dispatcher.cancel(self._number, kills)
        return self.cancelled()

    def _set_cancelled(self) -> None:
        """After Ctrl-C, it may be called again."""
        super().cancel()
        with self._condition:
            if self._state == "CANCELLED":
                self.set_running_or_notify_cancel()

    def _describe(self, number: int) -> str:
        return f"job {number} ({self._function})"

    def _note_death(self, number: int, death: Death) -> None:
        self._deaths = death.tries

    def _finish(self, number: int, message: Message | BaseException) -> None:
        if type(message) is Message and (result := message.try_decode()) is not message:
            return self._succeed(result)
        self._had_last_try = type(message) in (Message, TimeoutError) or self._was_killed_running
        self._dispatcher = None
        if isinstance(message, futures.CancelledError):
            return self._set_cancelled()
        is_failure, value = failures.outcome_of(message)
        return self.set_exception(value) if is_failure else self.set_result(value)

    def _succeed(self, result: Any) -> None:
        self._dispatcher = None
        with _watching:
            if self._own_condition is None:
                self._result = result
                self._state = "FINISHED"
                return
        self.set_result(result)
