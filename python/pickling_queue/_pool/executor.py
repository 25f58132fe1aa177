"""`Executor`: its arguments and its methods. The driver does the work."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import operator
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent import futures
from multiprocessing.context import BaseContext
from types import TracebackType
from typing import Any, ParamSpec, TypeVar

from .._pickling import main_module
from .._pickling.encoder import Encoder
from .._processes.context import Context, get_context
from . import driver as drivers
from . import failures, mapping, threads, worker
from .driver import Driver
from .future import Future

P = ParamSpec("P")
T = TypeVar("T")

_DEFAULT: Any = object()


class Executor(futures.Executor):
    """A `ProcessPoolExecutor` that outlives its workers, and is quick with arrays and tensors.

    A worker that dies is replaced, and its job is tried again. No other job is affected. The
    workers start with the first job, and end with this process at the latest.

    Args:
        max_workers: How many workers there are. The default is one for each core.
        mp_context: A context, ours or a standard one, for its start method and its reducers.
        initializer: Each worker calls this first. If it raises, a new worker tries again.
        initargs: Its arguments.
        max_tasks_per_child: A worker is replaced after this many jobs. With this, the default start
            method is spawn.
        retries: How often a job is started again after its worker has died. Give 0 if a job must
            never run twice. An exception or a timeout is never retried.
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
        retries: int = 1,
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
        self._terms = _checked(retries, timeout)
        self._options = worker.Options(
            seats=self._max_workers,
            reducers=mp_context._reducers,
            sends_main=not main_module.is_importable(),
            thread_limits=threads.limits_for(self._max_workers),
            max_jobs=max_tasks_per_child,
            initializer=initializer,
            initargs=tuple(initargs),
        )
        self._lock, self._is_shut_down = threading.RLock(), False
        self._driver: Driver | None = None

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Has a worker call `fn(*args, **kwargs)`, and returns at once.

        If many jobs wait already, the arguments are pickled only when the job's turn is near. So,
        as with the standard executor, do not change them until it has started.

        The future raises what the job raised, with the worker's traceback as its cause. It raises
        `WorkerDied` if the job's workers died, `TimeoutError` if it took too long, and
        `BrokenProcessPool` if no worker could be set up.

        Raises:
            RuntimeError: The executor has been shut down.
        """
        return self._submit((fn, args, kwargs), *self._terms)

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
        retries = self._terms[0] if retries is _DEFAULT else retries
        terms = _checked(retries, self._terms[1] if timeout is _DEFAULT else timeout)
        return self._submit((fn, tuple(args), dict(kwargs or {})), *terms)

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
        progress: bool = False,
    ) -> Iterator[T]:
        """Like the built-in `map`, with each call a job. The results come in order.

        It reads its inputs only a little ahead of the loop that takes the results. After a job's
        exception, or if the loop leaves early, the jobs that have not started are cancelled. If
        nothing ever asks for a result, every job is still run.

        Args:
            fn: The function. It is pickled once, and a worker may use one copy for many jobs.
            iterables: One for each of its arguments.
            timeout: The most seconds from now until the last result, as for the standard executor.
            chunksize: It has no effect, since small jobs are sent many at a time anyway.
            buffersize: The most jobs that it runs ahead. The default is 4 for each worker, and
                grows to 512 while jobs and results are small.
            progress: Whether to show a progress bar. That needs tqdm.

        Raises:
            RuntimeError: The executor has been shut down.
        """
        if operator.index(chunksize) < 1:
            raise ValueError("chunksize must be >= 1.")
        if buffersize is not None and operator.index(buffersize) < 1:
            raise ValueError("buffersize must be None or > 0")
        options: Any = {"timeout": timeout, "window": buffersize, "progress": progress}
        return mapping.start(
            self, self._running_driver(), fn, iterables, terms=self._terms, **options
        )

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Takes no more jobs, and lets the workers exit once the others are done.

        Args:
            wait: Whether to wait for that. Ctrl-C meanwhile kills the workers.
            cancel_futures: Whether to cancel the jobs that have not started.
        """
        with self._lock:
            self._is_shut_down, driver = True, self._driver
        if driver is None or driver.pid != os.getpid():
            return
        if cancel_futures:
            with driver.gate:
                owners: list[Any] = [*driver.held_back, *driver.owners.values(), *driver.maps]
            for owner in {id(owner): owner for owner in owners}.values():
                owner.cancel()
        try:
            driver.close()
        except BaseException:
            driver.stop()
            raise
        if wait:
            driver.join()
            self._driver = None

    def kill_workers(self) -> None:
        """Shuts down at once: kills the workers, and cancels all the jobs that are not done."""
        with self._lock:
            self._is_shut_down, driver = True, self._driver
        if driver is not None and driver.pid == os.getpid():
            driver.stop()
            self.shutdown()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        self.kill_workers() if isinstance(error, KeyboardInterrupt) else self.shutdown()

    def _submit(self, call: tuple[Any, ...], retries: int, timeout: float | None) -> Future[Any]:
        driver = self._running_driver()
        future: Future[Any] = Future()
        future._driver, future._number = driver, next(driver.numbers)
        future._function, future._unsent = failures.name_of(call[0]), (call, retries, timeout)
        with driver.gate:
            if driver.is_closed:
                raise RuntimeError("cannot schedule new futures after shutdown")
            if driver.held_back or not driver.engine.room()[0]:
                driver.hold_back(future)
            else:
                future._send_next()
        return future

    def _running_driver(self) -> Driver:
        if drivers.is_exiting:
            raise RuntimeError("cannot schedule new futures after interpreter shutdown")
        if (driver := self._driver) is not None:
            driver.check_owner()
            if not self._is_shut_down:
                return driver
        with self._lock:
            if self._is_shut_down:
                raise RuntimeError("cannot schedule new futures after shutdown")
            if self._driver is None:
                (driver := self._new_driver()).start()
                self._driver = driver
                weakref.finalize(self, _close, weakref.ref(driver)).atexit = False
            return self._driver

    def _new_driver(self) -> Driver:
        options, context = self._options, self._mp_context
        if options.sends_main and context.get_start_method() == "fork":
            main_module.before_fork()
            # Jobs come by value, so it must too, or their globals would replace those that it sets.
            encoder = Encoder(None, options.reducers)
            encoder.sends_main = True
            with contextlib.suppress(Exception):
                options.initializer = options.initializer and encoder.dumps(options.initializer)
        return Driver(options, functools.partial(_launch, context))


def _checked(retries: int, timeout: float | None) -> tuple[int, float | None]:
    if not 0 <= operator.index(retries) < 1 << 32:
        raise ValueError(f"retries must be at least 0, and under 2**32, not {retries}")
    if timeout is not None and not timeout > 0:
        raise ValueError(f"timeout must be more than 0 seconds, or None, not {timeout}")
    return retries, timeout


def _close(reference: weakref.ref[Driver]) -> None:
    if (driver := reference()) is not None and driver.pid == os.getpid():
        driver.close()


def _launch(context: Context, kit: worker.Kit) -> drivers.Process:
    process = context.Process(target=_serve, args=(kit,))
    process.start()
    return process


def _serve(kit: worker.Kit) -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    worker.serve(kit, parent.sentinel)
