"""`multiprocessing.Pool` on a dispatcher, in place of its own queues and three threads.

The standard methods make the results, and put *tasks* on `_taskqueue`, which is the `_Feeder` here.
A task is `(its result's number, its index in that result, function, args, kwargs)`.
"""

from __future__ import annotations

import contextlib
import functools
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from multiprocessing import pool as standard
from multiprocessing import util
from typing import Any

from .._native import Message
from .._pickling import main_module
from .._pickling.redefined import Inherited
from .._private import stdlib
from .._processes.process import Process
from .._signals import is_interrupt
from .._workers import failures, threads, worker
from .._workers.dispatcher import Dispatcher
from .._workers.driver import Death, JobLimits
from .._workers.launchers import LAUNCHERS, Launcher

#: The seconds that `terminate` waits for a worker that handles SIGTERM, before it kills that.
_GRACE = 60
#: The seconds that it waits for idle workers to exit, before it sends that signal.
_GRACE_WHEN_IDLE = 0.25

_STANDARD = vars(standard)


class Pool(standard.Pool):
    def __init__(
        self,
        processes: int | None,
        initializer: Callable[..., object] | None,
        initargs: Iterable[Any],
        maxtasksperchild: int | None,
        context: Any,
    ) -> None:
        self._pool: list[Any] = []
        self._state, self._ctx = standard.INIT, context
        self._processes = threads.cores() if processes is None else processes
        if self._processes < 1:
            raise ValueError("Number of processes must be at least 1")
        if maxtasksperchild is not None and not (
            isinstance(maxtasksperchild, int) and maxtasksperchild > 0
        ):
            raise ValueError("maxtasksperchild must be a positive int or None")
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        method, is_notebook = context.get_start_method(), not main_module.is_importable()
        options = worker.Options(
            seats=self._processes,
            reducers=context._reducers,
            sends_main=is_notebook and method != "fork",
            thread_limits={},
            max_jobs=maxtasksperchild,
            initializer=None if initializer is None else (initializer, tuple(initargs)),
            inherited=Inherited() if is_notebook and method == "fork" else None,
            gets_signals=True,
            runner=_Runner,
        )
        launcher = LAUNCHERS[method](functools.partial(_new_worker, context.Process))
        self._taskqueue = feeder = _Feeder(options, launcher, self._pool)
        self._cache = feeder.results
        self._terminate = util.Finalize(self, feeder.terminate, exitpriority=15)
        feeder.start()
        self._worker_handler = feeder._thread
        self._state = standard.RUN

    def apply_async(
        self,
        func: Callable[..., Any],
        args: Iterable[Any] = (),
        kwds: Mapping[str, Any] = {},
        callback: Callable[[Any], object] | None = None,
        error_callback: Callable[[BaseException], object] | None = None,
    ) -> Any:
        self._check_running()
        call = self._taskqueue.snapshot_or_error(func, args, kwds)
        result: Any = standard.ApplyResult(self, callback, error_callback)
        self._taskqueue.put_one(stdlib.number_of_result(result), call)
        return result

    def close(self) -> None:
        if self._state == standard.RUN:
            self._state = standard.CLOSE
            self._taskqueue.finish()

    def join(self) -> None:
        if self._state == standard.RUN:
            raise ValueError("Pool is still running")
        self._taskqueue.check_owner()
        self._taskqueue.has_ended.wait()

    def _repopulate_pool(self) -> None:
        """The dispatcher replaces workers by itself."""

    def _check_running(self) -> None:
        super()._check_running()  # type: ignore[misc]
        self._taskqueue.check_before_job()


def _new_worker(kind: type[Process], **arguments: Any) -> Process:
    process = kind(daemon=True, **arguments)
    process.name = process.name.replace("Process", "PoolWorker")
    return process


class _Feeder(Dispatcher):
    """A second thread reads each map's inputs, as fast as the workers take them."""

    def __init__(self, options: worker.Options, launcher: Launcher, workers: list[Any]) -> None:
        super().__init__(options, launcher)
        self._is_terminated = False
        #: The latest worker of each seat.
        self._workers = workers
        #: The results that are not ready, by their numbers.
        self.results: dict[int, Any] = {}
        self.has_ended, self._has_caught_up = threading.Event(), threading.Event()
        # The garbage collector may terminate the pool at any point, and this queue allows for that.
        self._steps: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        #: An entry for each step that is not done.
        self._unfinished_steps: deque[None] = deque()
        #: A map's result expects one thread at a time.
        self._setting = threading.RLock()
        self._feeding = threading.Thread(target=self._feed, name="pq pool feeder", daemon=True)

    def start(self) -> None:
        super().start()
        self._feeding.start()

    def _start_worker(self, seat: int) -> None:
        # Programs set this on the standard pool's thread, to keep it from replacing workers.
        if getattr(self._thread, "_state", None) == standard.TERMINATE:
            raise RuntimeError("the pool has been told to start no more workers")
        super()._start_worker(seat)
        self._workers[seat : seat + 1] = [self.processes[seat]]

    def snapshot_or_error(self, function: Any, args: Any, kwargs: Any) -> Any:
        if function is _STANDARD["_helper_reraises_exception"]:
            return args[0]  # The map's inputs raised it.
        try:
            return self.snapshot((_CHUNK_RUNNERS.get(id(function), function), args, kwargs))
        except Exception as error:
            if is_interrupt(error):
                raise
            return error

    def put(self, entry: tuple[Iterable[tuple[Any, ...]], Callable[[int], None] | None]) -> None:
        """Takes the tasks of a map, and what to tell their count to."""
        self._later(functools.partial(self._send_all, *entry))

    def put_one(self, number: int, call: Any) -> None:
        """Tasks start in the order in which they came, so it may have to follow a map's."""
        if self._unfinished_steps or isinstance(call, Exception):
            self._later(functools.partial(self._send_one, number, 0, call))
        else:
            self._send_one(number, 0, call)

    def finish(self) -> None:
        self._steps.put(None)

    def terminate(self) -> None:
        self._is_terminated = True
        self.stop(_GRACE)
        self.finish()
        is_own_thread = threading.current_thread() in (self._feeding, self._thread)
        # A signal handler may call this while its thread is sending a job.
        holds_gate = stdlib.is_held_by_this_thread(self._gate)
        if self._feeding.ident is not None and not (is_own_thread or holds_gate):
            self.has_ended.wait()

    def _later(self, step: Callable[[], None]) -> None:
        self._unfinished_steps.append(None)
        self._steps.put(step)

    def _feed(self) -> None:
        try:
            while (step := self._steps.get()) is not None:
                step()
                del step
                self._unfinished_steps.pop()
        finally:
            self.close()

    def _send_all(self, tasks: Iterable[Any], set_length: Callable[[int], None] | None) -> None:
        count = 0
        for number, index, *call in tasks:
            if self._is_terminated:
                return
            self._send_one(number, index, self.snapshot_or_error(*call))
            count = index + 1
            while self.is_backed_up():
                self._has_caught_up.clear()
                if self.is_backed_up():
                    self._has_caught_up.wait()
        if set_length is not None:
            set_length(count)

    def _send_one(self, number: int, index: int, call: Any) -> None:
        if not isinstance(call, Exception):
            try:
                return self.submit(
                    next(self.numbers), _Task(self, number, index), call, JobLimits()
                )
            except RuntimeError:
                if not self.is_closed:
                    raise
            call = ValueError("Pool not running")
        return self.set_outcome(number, index, True, call)

    def _send_held_back(self) -> None:
        super()._send_held_back()
        if not self.is_backed_up():
            self._has_caught_up.set()

    def set_outcome(self, number: int, index: int, is_failure: bool, value: Any) -> None:
        # As in the standard pool, what `terminate` has cut short never becomes ready.
        if self._is_terminated or (result := self.results.get(number)) is None:
            return
        if (
            is_failure
            and isinstance(value, StopIteration)
            and type(result) is not standard.ApplyResult
        ):
            # The exception would be taken for the end of the results.
            cause, value = value, RuntimeError("a job raised StopIteration")
            value.__cause__ = cause
        try:
            with self._setting:
                stdlib.set_in_result(result, index, not is_failure, value)
        except BaseException as error:
            # A callback raised it, after which the standard pool would answer nothing more.
            self.results.pop(number, None)
            stdlib.fail_result(result, error)

    def _terminate_workers(self) -> None:
        """Idle workers get the chance to end as planned, as the standard pool's do."""
        if not self.engine.unfinished():
            self._jobs.shutdown()
            self._wait_for_workers(_GRACE_WHEN_IDLE)
        super()._terminate_workers()

    def clean_up(self) -> None:
        try:
            super().clean_up()
        finally:
            self._has_caught_up.set()
            self.has_ended.set()


class _Task:
    """The owner of one job."""

    __slots__ = "_feeder", "_index", "_number"

    def __init__(self, feeder: _Feeder, number: int, index: int) -> None:
        self._feeder, self._number, self._index = feeder, number, index

    def _describe(self, number: int) -> str:
        return f"job {self._number}"

    def _note_death(self, number: int, death: Death) -> None:
        """The standard pool's results count no tries."""

    def _finish(self, number: int, message: Message | BaseException) -> None:
        outcome = failures.outcome_of(message, _STANDARD["RemoteTraceback"])
        self._feeder.set_outcome(self._number, self._index, *outcome)


class _Runner(worker.Runner):
    """What the standard pool's workers do differently from an executor's."""

    def _reply(self, outcome: object, is_failure: bool) -> None:
        # Leaving the pool's `with` block signals the workers, which would lose what they printed.
        with contextlib.suppress(OSError):
            stdlib.flush_streams()
        try:
            super()._reply(outcome, is_failure)
        except Exception as error:
            raise standard.MaybeEncodingError(error, outcome) from None  # type: ignore[attr-defined]

    def _fail(self, error: BaseException, stage: str) -> None:
        if not isinstance(error, Exception):
            raise error  # `sys.exit` ends the worker, and not whoever asks for the result.
        super()._fail(error, stage)


def _map_chunk(chunk: tuple[Any, Any]) -> list[Any]:
    function, items = chunk
    return [function(item) for item in items]


def _starmap_chunk(chunk: tuple[Any, Any]) -> list[Any]:
    function, items = chunk
    return [function(*item) for item in items]


#: The standard ones end a chunk early, and without an error, if a job raises `StopIteration`.
_CHUNK_RUNNERS = {
    id(_STANDARD["mapstar"]): _map_chunk,
    id(_STANDARD["starmapstar"]): _starmap_chunk,
}
