"""`Executor.map`.

Each item, or each chunk, is a job of its own, so a failure, a death or a timeout belongs to that
alone. Tiny ones are quick because they have no futures, the function is pickled once, and their
results are collected many at a time.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import CancelledError
from dataclasses import dataclass
from typing import Any, NoReturn

from .._native import Message
from .._pickling.decoder import holding
from .._signals import is_interrupt
from .._workers import failures, worker
from .._workers.dispatcher import Dispatcher
from .._workers.driver import Death, JobLimits


@dataclass(frozen=True)
class MapOptions:
    limits: JobLimits
    timeout: float | None
    chunksize: int
    buffersize: int | None
    return_exceptions: bool
    progress: bool


@dataclass
class _Unpicklable:
    error: Exception

    def __reduce__(self) -> NoReturn:
        raise self.error.with_traceback(None)


class MapJobs:
    """The jobs of one map, as the dispatcher sees them. `Results` is what the user holds."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        function: Callable[..., Any],
        iterables: tuple[Iterable[Any], ...],
        options: MapOptions,
    ) -> None:
        self.dispatcher, self._chunksize = dispatcher, options.chunksize
        retries, timeout = options.limits.retries, options.limits.timeout
        self._limits = JobLimits(retries, timeout and timeout * options.chunksize)
        self._name = failures.name_of(function)
        self._is_finite = any(isinstance(it, Sized) for it in iterables)
        #: The jobs are numbered from here. No other job has such a number.
        self.first = (next(dispatcher.numbers) + 1) << 36
        #: The number of the next job to be submitted, and of the next whose result is to be given.
        self.submitted = self.given = self.first
        #: The arguments of each job. `None` once they have ended.
        self.inputs: Iterator[tuple[Any, ...]] | None = zip(*iterables, strict=False)
        if options.chunksize > 1:
            self.inputs = self._chunks(self.inputs)
        #: What ended the inputs early. It is raised after the last result.
        self.ending: BaseException | None = None
        self.outcomes: dict[int, Message | BaseException] = {}
        self.keeps_outcomes = True
        #: Held while inputs are read, since any thread may shut the executor down.
        self._lock = threading.RLock()
        #: Released when the outcome that `_awaited` names is there.
        self._arrived, self._awaited = threading.Lock(), -1
        self._function = self._snapshot(function)

    def _snapshot(self, obj: object) -> Any:
        """Of a part of a job. If that cannot be pickled, neither can the job."""
        try:
            return self.dispatcher.snapshot(obj)
        except Exception as error:
            if is_interrupt(error):
                raise
            return _Unpicklable(error)

    def read(self, jobs: int | None) -> None:
        """Submits that many more jobs, or all the rest. Raises what the inputs raise."""
        with self._lock:
            if (inputs := self.inputs) is None:
                return
            wanted, is_over = None if jobs is None else self.submitted + jobs, True
            try:
                self._submit_each(itertools.islice(inputs, jobs))
                is_over = self.submitted != wanted
            finally:
                if is_over:
                    self.inputs = self._function = None
                    self.dispatcher.maps.discard(self)

    def read_for_later(self, jobs: int | None) -> None:
        """Like `read`, but an error waits until the results before it have been given."""
        with self._lock:
            try:
                self.read(jobs)
            except BaseException as error:
                # Even after Ctrl-C, the results must not seem to have come to their end.
                self.ending = error
                if not isinstance(error, Exception) or is_interrupt(error):
                    raise

    def _chunks(self, items: Iterator[tuple[Any, ...]]) -> Iterator[tuple[Any, ...]]:
        """Each item is pickled as it is read, since the inputs may change it for the next."""
        while chunk := list(map(self._snapshot, itertools.islice(items, self._chunksize))):
            yield self._function, chunk

    def _submit_each(self, inputs: Iterator[tuple[Any, ...]]) -> None:
        dispatcher = self.dispatcher
        function = self._function if self._chunksize == 1 else worker.run_chunk
        short_snapshot, submit, limits = dispatcher.short_snapshot, dispatcher.submit, self._limits
        for args in inputs:
            call = function, args, None
            try:
                taken = short_snapshot(call, None) or dispatcher.long_snapshot(call)
            except Exception as error:
                if is_interrupt(error):
                    raise
                self._finish(self.submitted, error)
            else:
                submit(self.submitted, self, taken, limits)
            self.submitted += 1

    def _before_closing(self) -> None:
        # An endless input is fine for a loop that has left it, but cannot be run to its end.
        if self.given == self.first or self._is_finite:
            self.read_for_later(None)
        else:
            self._end_with(RuntimeError("the executor was shut down before the map's inputs ended"))

    def _end_with(self, error: BaseException) -> None:
        with self._lock:
            if self.inputs is not None:
                self.ending, self.inputs = error, None
        self.dispatcher.maps.discard(self)

    def cancel(self) -> None:
        """Submits no more, and takes back what has not started, the last job first."""
        self._end_with(CancelledError("the map was cancelled"))
        for number in reversed(range(self.given, self.submitted)):
            if number in self.dispatcher.owners:
                self.dispatcher.cancel(number, kills=False)

    def has_ended_at(self, number: int) -> bool:
        with self._lock:
            return number == self.submitted

    def wait_for(self, number: int, deadline: float | None) -> None:
        self._arrived.acquire(blocking=False)
        self._awaited = number
        while number not in self.outcomes:
            left = -1 if deadline is None else max(deadline - time.monotonic(), 0)
            if not self._arrived.acquire(timeout=left):
                raise TimeoutError("the map's next result did not come in time")

    def _describe(self, number: int) -> str:
        unit = "item" if self._chunksize == 1 else "chunk"
        return f"{unit} {number - self.first} of the map ({self._name})"

    def _note_death(self, number: int, death: Death) -> None:
        """A map counts no tries."""

    def _finish(self, number: int, message: Message | BaseException) -> None:
        if self.keeps_outcomes:
            # Results may wait in any number, and this process may hold only so many descriptors.
            if type(message) is Message and not message.is_plain and message.descriptors:
                is_failure, value = failures.outcome_of(message)
                message = value if is_failure else holding(value)
            self.outcomes[number] = message
        if number == self._awaited:
            # Another thread that cancels jobs may have released it.
            with contextlib.suppress(RuntimeError):
                self._arrived.release()


class Results(Iterator[Any]):
    """What `map` returns. Like a generator, it ends after an exception, and can be closed."""

    #: It is set last, so one whose making is interrupted has no jobs.
    _mapping: MapJobs | None = None

    def __init__(
        self, mapping: MapJobs, executor: object, options: MapOptions, total: int | None
    ) -> None:
        # An executor that is dropped shuts down, and this may still need it.
        self._executor, self._options = executor, options
        self._deadline = None if options.timeout is None else time.monotonic() + options.timeout
        self._rest_of_chunk: deque[Any] = deque()
        self._bar = None
        if options.progress:
            from tqdm.auto import tqdm

            self._bar = tqdm(total=total)
        self._mapping = mapping

    def __next__(self) -> Any:
        if (mapping := self._mapping) is None:
            raise StopIteration
        try:
            if self._options.chunksize == 1:
                value = self._next_outcome(mapping)
            else:
                if not self._rest_of_chunk:
                    self._rest_of_chunk.extend(self._next_outcome(mapping))
                value = self._rest_of_chunk.popleft()
            if self._bar is not None:
                self._bar.update()
            return value
        except BaseException:
            self.close()
            raise

    def _next_outcome(self, mapping: MapJobs) -> Any:
        number, window = mapping.given, self._options.buffersize
        if window and (free := window - (mapping.submitted - number)) > 0:
            mapping.read_for_later(free)
        if number not in mapping.outcomes:
            if mapping.has_ended_at(number):
                raise StopIteration if mapping.ending is None else mapping.ending
            mapping.wait_for(number, self._deadline)
        mapping.given = number + 1
        message = mapping.outcomes.pop(number)
        if type(message) is Message and (value := message.try_decode()) is not message:
            return value
        is_failure, value = failures.outcome_of(message)
        if not is_failure:
            return value
        # A cancelled job has no outcome, and neither has one whose unpickling was interrupted.
        is_outcome = not isinstance(message, CancelledError) and not is_interrupt(value)
        if self._options.return_exceptions and is_outcome:
            return value
        if isinstance(value, StopIteration):
            # The exception would be taken for the end of the results.
            raise RuntimeError("a job raised StopIteration") from value
        raise value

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
        if mapping is None or mapping.dispatcher.pid != os.getpid():
            return
        if mapping.given > mapping.first:
            self.close()
        else:
            # Nobody wanted the results, so the jobs were for their effects.
            mapping.keeps_outcomes = False
            mapping.outcomes.clear()
            mapping.read_for_later(None)


def start(
    executor: object,
    dispatcher: Dispatcher,
    function: Callable[..., Any],
    iterables: tuple[Iterable[Any], ...],
    options: MapOptions,
) -> Results:
    lengths = [len(it) for it in iterables if isinstance(it, Sized)]
    total = min(lengths, default=0) if len(lengths) == len(iterables) else None
    mapping = MapJobs(dispatcher, function, iterables, options)
    results = Results(mapping, executor, options, total)
    try:
        dispatcher.maps.add(mapping)
        if options.buffersize is None:
            mapping.read(None)
        else:
            mapping.read_for_later(options.buffersize)
    except BaseException as error:
        # After an error of the inputs, the jobs before it still run, as with the standard executor.
        if not isinstance(error, Exception) or is_interrupt(error):
            results.close()
        raise
    return results
