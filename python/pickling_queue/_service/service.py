"""`Service`: its arguments and its methods. An executor with a `Host` does the work."""

from __future__ import annotations

import dataclasses
import inspect
import operator
from collections.abc import Iterable, Mapping
from multiprocessing.context import BaseContext
from typing import Any, Self

from .._pool.executor import Executor
from .._pool.future import Future
from . import worker
from .batching import BatchRule, rule_in
from .calls import Call, StreamCall
from .host import Host
from .stream import Stream


class _Pool(Executor):
    restart = False

    def _new_dispatcher(self) -> Host:
        options = dataclasses.replace(self._options, runner=worker.Runner, reports_set_up=True)
        return Host(options, self._new_launcher(), self._limits, self.restart)


class Service:
    """Makes one object of a class in each of its workers, and runs that object's methods there.

    The workers start at once. A worker runs one call at a time, and no call ever runs twice.

    Args:
        kind: The class.
        args, kwargs: For its constructor.
        workers: How many objects there are. Any of them may get a call.
        restart: Whether a worker that dies is replaced, with a new object. Otherwise, later calls
            raise `WorkerDied`, since the object's state is lost.
        timeout: The most seconds that a call, a batch or one item of a stream may take, once it has
            started. It then fails with `TimeoutError`, and its worker is killed.
        mp_context: A context, ours or a standard one, for its start method and its reducers.

    Raises:
        ValueError, TypeError: An argument is out of range, or of the wrong type.

    >>> import collections
    >>> with pq.Service(collections.Counter, args=["hello"]) as letters:
    ...     letters.submit("update", "world").result()
    ...     letters.submit("most_common", 1).result()
    [('l', 3)]
    """

    __module__ = "pickling_queue"

    def __init__(
        self,
        kind: type,
        args: Iterable[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        workers: int = 1,
        restart: bool = False,
        timeout: float | None = None,
        mp_context: BaseContext | None = None,
    ) -> None:
        if not isinstance(kind, type):
            raise TypeError(f"a service takes a class, with args for its constructor, not {kind!r}")
        if isinstance(args, str | bytes):
            raise TypeError(f"args must be a tuple of arguments, as in args=({args!r},)")
        if operator.index(workers) < 1:
            raise ValueError(f"workers must be at least 1, not {workers}")
        self._kind, making = kind, (kind, tuple(args), dict(kwargs or {}))
        #: For each method that has been called, its rule if it is batched.
        self._rules: dict[str, BatchRule | None] = {}
        self._pool = _Pool(workers, mp_context, worker.construct, making, timeout=timeout)
        self._pool.restart = restart
        self._pool._running_dispatcher()

    def wait_ready(self, timeout: float | None = None) -> None:
        """Waits until every worker has its object, for at most `timeout` seconds.

        Raises:
            TimeoutError: Some were not ready in time. They go on.
            WorkerDied: A worker has died, and there is no `restart`.

        Whatever the constructor raised comes through too, with its traceback as the cause.
        """
        host: Any = self._pool._running_dispatcher()
        host.wait_ready(timeout)

    def submit(self, method: str, /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Calls the `method` of that name with `args` and `kwargs` as they are now.

        The future gives its result. It raises what the method raised, or `WorkerDied`.

        Raises:
            TypeError: It is a generator, or is batched and is not given just one argument.
            WorkerDied: A worker has died, and there is no `restart`.
            BrokenProcessPool: The constructor has raised.
            RuntimeError: The service has been shut down.
        """
        if method not in self._rules:
            self._rules[method] = self._checked_rule(method, streams=False)
        call = Call()
        call._function = method
        if (rule := self._rules[method]) is None:
            job: Any = worker.call, (method, args, kwargs), None
        elif len(args) == 1 and not kwargs:
            job, call.rule = args, rule
        else:
            raise TypeError(f"{method} is batched, so each call takes one positional argument")
        return self._pool._submit(job, self._pool._limits, None, call)

    async def call_async(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """Like `submit` of `method` with `args` and `kwargs`, and awaits the result.

        If it is cancelled, as by `asyncio.timeout`, a call that has not started never does.
        """
        future: Any = self.submit(method, *args, **kwargs)
        try:
            await future._wait_async(future.add_done_callback)
            return future.result()
        finally:
            future.cancel()
            del future  # An exception's traceback would tie it in a cycle.

    def stream(self, method: str, /, *args: Any, **kwargs: Any) -> Stream[Any]:
        """Runs the generator `method` with `args` and `kwargs`, for a `for` or `async for` loop.

        The generator keeps its worker until it ends, and is at most 16 items ahead of the loop.
        Its exception, or a death, is raised after the items that came before. Closing or dropping
        the stream stops it. The errors are those of `submit`.

        >>> import collections
        >>> with pq.Service(collections.Counter, args=["aab"]) as letters:
        ...     list(letters.stream("elements"))
        ['a', 'a', 'b']
        """
        if self._checked_rule(method, streams=True):
            raise TypeError(f"{method} is batched, so it cannot stream; use submit")
        stream = Stream[Any](call := StreamCall(method), self)
        limits = self._pool._limits
        job = worker.stream, (call.credit.block, limits.timeout, method, args, kwargs), None
        self._pool._submit(job, limits, None, call)
        return stream

    def _checked_rule(self, name: str, streams: bool) -> BatchRule | None:
        """For the class's method. If that has none, the object may."""
        if not isinstance(name, str):
            raise TypeError(f"a method is called by its name, not {name!r}")
        method = getattr(self._kind, name, None)
        if inspect.iscoroutinefunction(method) or inspect.isasyncgenfunction(method):
            raise TypeError(f"{name} is async, and a service's workers have no event loop")
        if inspect.isgeneratorfunction(method) and not streams:
            raise TypeError(f"{name} is a generator; use stream")
        return rule_in(self._kind, name)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Takes no more calls, and lets the workers exit once the others are done.

        A stream whose reader then takes nothing for a second ends with an error. A worker that is
        still making its object when no call is left is killed.

        Args:
            wait: Whether to wait for that. Ctrl-C meanwhile kills the workers.
            cancel_futures: Whether to cancel the calls that have not started.
        """
        self._pool.shutdown(wait, cancel_futures=cancel_futures)

    def kill_workers(self) -> None:
        """Shuts down at once: kills the workers, and cancels all the calls that are not done."""
        self._pool.kill_workers()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self._pool.__exit__(*exception)
