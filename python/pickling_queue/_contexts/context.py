"""Contexts, which hand our queues and processes to pools, executors and loaders."""

from __future__ import annotations

import functools
import multiprocessing
from collections.abc import Callable, Iterable
from multiprocessing import context
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any, ClassVar

from .. import _torch_workers
from .._pickling import main_module
from .._pickling.reducers import Reducer, Reducers, Table
from .._private import stdlib
from .._processes import process
from .._processes.spawn_arguments import Role
from .._queues import event, pipe, queue, simple
from . import standard_executor

if TYPE_CHECKING:
    from multiprocessing.pool import Pool

#: The start method that stands for our context, after `install`.
NAME = "pickling_queue"


class Context(context.BaseContext):
    """A `multiprocessing` context whose queues, pipes, events, pools and processes are ours.

    `get_context` makes one, and gives it its `reducers`. All that is not listed here, such as
    `Lock`, is the standard library's.

    >>> with pq.get_context("fork").Pool(2) as pool:
    ...     pool.map(lambda n: n * n, range(4))
    [0, 1, 4, 9]
    """

    __module__ = "pickling_queue"

    _name: str
    _process: ClassVar[type[process.Process]]

    def __init__(self, reducers: Reducers) -> None:
        self._reducers = reducers

    def register(self, kind: type | str, reducer: Reducer) -> None:
        """Sets the `reducer` for a `kind` of object, as `Queue.register` does.

        It applies to all of this context's queues, and to its processes' arguments.
        """
        self._reducers.register(kind, reducer)

    def get_context(self, method: str | None = None) -> Context:  # type: ignore[override]
        """This context, or one with the same reducers and another start `method`."""
        return self if method in (None, self._name) else _of(method, self._reducers)

    @functools.cached_property
    def Process(self) -> type[multiprocessing.process.BaseProcess]:
        """A class like `multiprocessing.Process`. Its arguments travel as messages do."""
        return self._process._with(self._reducers, _find_role)

    def Queue(  # type: ignore[override]
        self, maxsize: int = 0, *, capacity_bytes: int | None = None, reducers: Table | None = None
    ) -> queue.Queue[Any]:
        """A `Queue` with this context's reducers. It explains `maxsize` and `capacity_bytes`."""
        return queue.Queue(maxsize, ctx=self, capacity_bytes=capacity_bytes, reducers=reducers)

    def JoinableQueue(  # type: ignore[override]
        self, maxsize: int = 0, *, capacity_bytes: int | None = None, reducers: Table | None = None
    ) -> queue.JoinableQueue[Any]:
        """A `JoinableQueue`. `maxsize`, `capacity_bytes` and `reducers` are as for `Queue`."""
        return queue.JoinableQueue(
            maxsize, ctx=self, capacity_bytes=capacity_bytes, reducers=reducers
        )

    def SimpleQueue(  # type: ignore[override]
        self, *, capacity_bytes: int | None = simple.SIMPLE_BYTES, reducers: Table | None = None
    ) -> simple.SimpleQueue[Any]:
        """A `SimpleQueue` with this context's reducers. It explains `capacity_bytes`."""
        return simple.SimpleQueue(ctx=self, capacity_bytes=capacity_bytes, reducers=reducers)

    def Event(self) -> event.Event:  # type: ignore[override]
        """A new `Event`."""
        return event.Event()

    def Pipe(self, duplex: bool = True) -> tuple[Connection[Any, Any], Connection[Any, Any]]:
        """Two connections as `multiprocessing.Pipe` gives, which send objects as our queues do.

        Unless it is `duplex`, the first only receives and the second only sends.
        """
        sends_main = self._name != "fork" and not main_module.is_importable()
        return pipe.pipe(duplex, self._reducers, sends_main)

    def Pool(
        self,
        processes: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        maxtasksperchild: int | None = None,
    ) -> Pool:
        """A `multiprocessing.Pool` in which a dead worker's job raises `WorkerDied`.

        `processes`, `initializer`, `initargs` and `maxtasksperchild` are the standard ones.
        """
        from . import pool

        return pool.Pool(processes, initializer, initargs, maxtasksperchild, context=self)

    def __reduce__(self) -> Any:
        return type(self), (self._reducers,)


class ForkContext(Context, context.ForkContext):  # type: ignore[misc]
    _process = process.ForkProcess


class SpawnContext(Context, context.SpawnContext):  # type: ignore[misc]
    _process = process.SpawnProcess


class ForkServerContext(Context, context.ForkServerContext):  # type: ignore[misc]
    _process = process.ForkServerProcess


def _find_role(started: process.Process) -> Role | None:
    standard_executor.before_start(started)
    return _torch_workers.find_role(started)


_OURS: dict[type, type[Context]] = {
    context.ForkContext: ForkContext,
    context.SpawnContext: SpawnContext,
    context.ForkServerContext: ForkServerContext,
}


def _of(method: str | None, reducers: Reducers) -> Context:
    if method in (None, NAME):
        # Asking for the default outright would fix it, and `set_start_method` would then fail.
        chosen = multiprocessing.get_start_method(allow_none=True)
        method = chosen or multiprocessing.get_all_start_methods()[0]
        if type(multiprocessing.get_context(method)) not in _OURS:
            # The method is another library's, as in a worker of joblib's. A child that Python
            # spawns is told to use that method too, and fails if it has not heard of it.
            method = "fork"
    if (ours := _OURS.get(type(multiprocessing.get_context(method)))) is None:
        raise ValueError(f'the start method must be "fork", "spawn" or "forkserver": {method!r}')
    return ours(reducers)


def get_context(method: str | None = None, *, reducers: Table | None = None) -> Context:
    """Returns a new context, to give to a DataLoader or an executor, or to make queues and pools.

    Args:
        method: `"fork"`, `"spawn"` or `"forkserver"`. By default, it is `multiprocessing`'s.
        reducers: A dict from types, or their full names, to reducers. See `Queue.register`.

    Raises:
        ValueError: There is no such start method.

    >>> from torch.utils.data import DataLoader
    >>> ctx = pq.get_context("fork")
    >>> list(DataLoader(range(4), batch_size=2, num_workers=2, multiprocessing_context=ctx))
    [tensor([0, 1]), tensor([2, 3])]
    """
    return _of(method, Reducers(reducers))


def register_name(reducers: Reducers) -> None:
    """Lets `multiprocessing.get_context` find our context by `NAME`."""
    stdlib.CONTEXTS[NAME] = _of(None, reducers)


def in_place_of(own: Any, reducers: Reducers) -> Any:
    """Our context with the start method of a standard one, or of `None`. Any other is kept."""
    if own is None or type(own) is context.DefaultContext:
        return _of(None, reducers)
    return _OURS[type(own)](reducers) if type(own) in _OURS else own
