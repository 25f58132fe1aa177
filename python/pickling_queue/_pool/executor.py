"""`Executor`: its arguments and its methods. The dispatcher does the work."""

from __future__ import annotations

import functools
import operator
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent import futures
from multiprocessing.context import BaseContext
from types import TracebackType
from typing import Any, ParamSpec, TypeVar

from .._contexts.context import Context, get_context
from .._pickling import main_module
from .._signals import is_interrupt
from .._workers import failures, threads, worker
from .._workers.dispatcher import Dispatcher
from .._workers.driver import JobLimits
from .._workers.launchers import LAUNCHERS, Launcher
from . import exiting, mapping
from .future import Future, release_forgotten_locks

P = ParamSpec("P")
T = TypeVar("T")

_DEFAULT: Any = object()


class Executor(futures.Executor):
    """A `ProcessPoolExecutor` that outlives its workers, and is quick with arrays and tensors.

    A worker that dies is replaced, and only its own job fails. The workers start with the first
    job, and end with this process at the latest.

    Args:
        max_workers: How many workers there are. The default is one for each core that may be used.
        mp_context: A context, ours or a standard one, for its start method and its reducers.
        initializer: Each worker calls this first. If it raises, a new worker tries again.
        initargs: Its arguments.
        max_tasks_per_child: A worker is replaced after this many jobs. With this, the default start
            method is spawn.
        retries: How often a job is started again after its worker has died. By default, no job
            runs twice. An exception or a timeout is never retried.
        timeout: The most seconds that a job may run, from when a worker starts it. Its worker is
            then killed, with the programs that it has started, and it fails with `TimeoutError`.

    Raises:
        ValueError, TypeError: An argument is out of range, or of the wrong type.

    >>> with pq.Executor(2, timeout=60) as pool:
    ...     pool.submit(pow, 2, 10).result(), list(pool.map(abs, range(-2, 1)))
    (1024, [2, 1, 0])
    """

    __module__ = "pickling_queue"

    def __init__(
        self,
        max_workers: int | None = None,
        mp_context: BaseContext | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        *,
        max_tasks_per_child: int | None = None,
        retries: int = 0,
        timeout: float | None = None,
    ) -> None:
        if max_workers is not None and operator.index(max_workers) < 1:
            raise ValueError("max_workers must be greater than 0")
        if max_tasks_per_child is not None and operator.index(max_tasks_per_child) < 1:
            raise ValueError("max_tasks_per_child must be >= 1")
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        if not isinstance(mp_context, Context):
            default = None if max_tasks_per_child is None else "spawn"
            mp_context = get_context(mp_context.get_start_method() if mp_context else default)
        # Other libraries read these two, as the standard executor has them.
        self._max_workers, self._mp_context = max_workers or threads.cores(), mp_context
        self._limits = _checked(retries, timeout)
        self._options = worker.Options(
            seats=self._max_workers,
            reducers=mp_context._reducers,
            sends_main=not main_module.is_importable(),
            thread_limits=threads.limits_for(self._max_workers),
            max_jobs=max_tasks_per_child,
            initializer=None if initializer is None else (initializer, tuple(initargs)),
        )
        self._lock, self._is_shut_down = threading.RLock(), False
        self._dispatcher: Dispatcher | None = None

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Has a worker call `fn(*args, **kwargs)`, and returns at once.

        The job gets the arguments as they are now, so you may change them afterwards.

        The future raises what the job raised, with the worker's traceback as its cause. It raises
        `WorkerDied` if the job's workers died, `TimeoutError` if it took too long, and
        `BrokenProcessPool` if no worker could be set up.

        Raises:
            RuntimeError: The executor has been shut down.
        """
        return self._submit((fn, args, kwargs or None), self._limits)

    def schedule(
        self,
        fn: Callable[..., T],
        args: Iterable[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        timeout: float | None = _DEFAULT,
        retries: int = _DEFAULT,
    ) -> Future[T]:
        """Like `submit` of `fn` with `args` and `kwargs`, with a `timeout` or `retries` of its own.

        >>> import time
        >>> with pq.Executor(1) as pool:
        ...     type(pool.schedule(time.sleep, [60], timeout=0.1).exception())
        <class 'TimeoutError'>
        """
        retries = self._limits.retries if retries is _DEFAULT else retries
        limits = _checked(retries, self._limits.timeout if timeout is _DEFAULT else timeout)
        return self._submit((fn, tuple(args), dict(kwargs or {})), limits)

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
        return_exceptions: bool = False,
        progress: bool = False,
    ) -> Iterator[T]:
        """Like the built-in `map`, with each call a job. The results come in order.

        It reads all its inputs now, and the jobs run whether or not their results are read. After
        a job's exception, or if the loop leaves early, those that have not started are cancelled.

        Args:
            fn: The function. Each job gets a copy of its own, with all that is bound to it.
            iterables: One for each of its arguments.
            timeout: The most seconds from now until the last result, as for the standard executor.
            chunksize: How many items make one job. Tiny items are quick without it. It helps if
                `fn` is slow to unpickle.
            buffersize: Makes it read its inputs as they are needed, at most this many jobs ahead.
            return_exceptions: Whether an item's exception takes the place of its result, and the
                others go on. Each item is then a job of its own, whatever `chunksize` is.
            progress: Whether to show a progress bar. That needs tqdm.

        Raises:
            RuntimeError: The executor has been shut down.
        """
        if operator.index(chunksize) < 1:
            raise ValueError("chunksize must be >= 1.")
        if buffersize is not None and operator.index(buffersize) < 1:
            raise ValueError("buffersize must be None or > 0")
        options = mapping.MapOptions(
            limits=self._limits,
            timeout=timeout,
            chunksize=1 if return_exceptions else chunksize,
            buffersize=buffersize,
            return_exceptions=return_exceptions,
            progress=progress,
        )
        release_forgotten_locks()
        return mapping.start(self, self._running_dispatcher(), fn, iterables, options)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Takes no more jobs, and lets the workers exit once the others are done.

        Args:
            wait: Whether to wait for that. Ctrl-C meanwhile kills the workers.
            cancel_futures: Whether to cancel the jobs that have not started.
        """
        with self._lock:
            self._is_shut_down, dispatcher = True, self._dispatcher
        if dispatcher is None or dispatcher.pid != os.getpid():
            return
        release_forgotten_locks()
        if cancel_futures:
            dispatcher.cancel_all()
        try:
            dispatcher.close()
        except BaseException:
            dispatcher.stop()
            raise
        if wait:
            dispatcher.join()
            self._dispatcher = None

    def kill_workers(self) -> None:
        """Shuts down at once: kills the workers, and cancels all the jobs that are not done."""
        self._stop(grace=0)

    def terminate_workers(self) -> None:
        """Like `kill_workers`, but the workers first get SIGTERM, and a second to act on it."""
        self._stop(grace=1)

    def _stop(self, grace: float) -> None:
        with self._lock:
            self._is_shut_down, dispatcher = True, self._dispatcher
        if dispatcher is not None and dispatcher.pid == os.getpid():
            dispatcher.stop(grace)
            self.shutdown()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        self.kill_workers() if isinstance(error, KeyboardInterrupt) else self.shutdown()

    def _submit(
        self,
        call: tuple[Any, ...],
        limits: JobLimits,
        snapshot: Callable[[Dispatcher, Any], Any] | None = None,
        future: Future[Any] | None = None,
    ) -> Future[Any]:
        dispatcher = self._running_dispatcher()
        if future is None:
            future = Future()
            future._function = failures.name_of(call[0])
        try:
            if snapshot is None:
                taken = dispatcher.short_snapshot(call, None) or dispatcher.long_snapshot(call)
            else:
                taken = snapshot(dispatcher, call)
        except (Exception, SystemExit) as error:
            if is_interrupt(error):
                raise
            future._had_last_try = False
            future.set_exception(error)
            return future
        future._dispatcher = dispatcher
        future._number = number = next(dispatcher.numbers)
        dispatcher.submit(number, future, taken, limits)
        return future

    def _running_dispatcher(self) -> Dispatcher:
        if exiting.is_exiting:
            raise RuntimeError(exiting.TOO_LATE)
        if (dispatcher := self._dispatcher) is not None:
            dispatcher.check_before_job()
            if not self._is_shut_down:
                return dispatcher
        with self._lock:
            if self._is_shut_down:
                raise RuntimeError("cannot schedule new futures after shutdown")
            if self._dispatcher is None:
                self._start(self._new_dispatcher())
            assert self._dispatcher is not None
            return self._dispatcher

    def _start(self, dispatcher: Dispatcher) -> None:
        try:
            dispatcher.start()
            exiting.finish_at_exit(dispatcher)
            weakref.finalize(self, _close, weakref.ref(dispatcher)).atexit = False
            self._dispatcher = dispatcher
        except BaseException:
            dispatcher.stop()  # After Ctrl-C, nothing else would end its thread and its workers.
            raise

    def _new_dispatcher(self) -> Dispatcher:
        return Dispatcher(self._options, self._new_launcher())

    def _new_launcher(self) -> Launcher:
        context: Any = self._mp_context
        # A daemonic process's children would be daemonic too, and jobs could start no processes.
        kind = functools.partial(context.Process, daemon=False)
        return LAUNCHERS[context.get_start_method()](kind)


def _checked(retries: int, timeout: float | None) -> JobLimits:
    if not 0 <= operator.index(retries) < 1 << 32:
        raise ValueError(f"retries must be at least 0, and under 2**32, not {retries}")
    if timeout is not None and not timeout > 0:
        raise ValueError(f"timeout must be more than 0 seconds, or None, not {timeout}")
    return JobLimits(retries, timeout)


def _close(reference: weakref.ref[Dispatcher]) -> None:
    if (dispatcher := reference()) is not None and dispatcher.pid == os.getpid():
        dispatcher.close()
