"""Contexts, which hand our queues and processes to pools, executors and loaders."""

from __future__ import annotations

import functools
import multiprocessing
from multiprocessing import context
from typing import Any, ClassVar

from .._pickling.reducers import Reducer, Reducers, Table
from .._queues import event, queue, simple
from .._stored import stored
from . import process


@stored
class Context(context.BaseContext):
    """A `multiprocessing` context. `get_context` makes one."""

    __module__ = "pickling_queue"

    _name: str
    _process: ClassVar[type[process.Process]]

    def __init__(self, reducers: Reducers) -> None:
        self._reducers = reducers

    def register(self, kind: type | str, reducer: Reducer) -> None:
        """Like `Queue.register`, for all of this context's queues and its processes' arguments."""
        self._reducers.register(kind, reducer)

    def get_context(self, method: str | None = None) -> Context:  # type: ignore[override]
        """This context, or one with the same reducers and another start method."""
        return self if method in (None, self._name) else _of(method, self._reducers)

    @functools.cached_property
    def Process(self) -> type[multiprocessing.process.BaseProcess]:
        return self._process._with(self._reducers)

    def Queue(  # type: ignore[override]
        self, maxsize: int = 0, *, capacity_bytes: int | None = None, reducers: Table | None = None
    ) -> queue.Queue[Any]:
        return queue.Queue(maxsize, ctx=self, capacity_bytes=capacity_bytes, reducers=reducers)

    def JoinableQueue(  # type: ignore[override]
        self, maxsize: int = 0, *, capacity_bytes: int | None = None, reducers: Table | None = None
    ) -> queue.JoinableQueue[Any]:
        return queue.JoinableQueue(
            maxsize, ctx=self, capacity_bytes=capacity_bytes, reducers=reducers
        )

    def SimpleQueue(  # type: ignore[override]
        self, *, capacity_bytes: int | None = simple.SIMPLE_BYTES, reducers: Table | None = None
    ) -> simple.SimpleQueue[Any]:
        return simple.SimpleQueue(ctx=self, capacity_bytes=capacity_bytes, reducers=reducers)

    def Event(self) -> event.Event:  # type: ignore[override]
        return event.Event()

    def __reduce__(self) -> Any:
        return type(self), (self._reducers,)


@stored
class ForkContext(Context, context.ForkContext):  # type: ignore[misc]
    _process = process.ForkProcess


@stored
class SpawnContext(Context, context.SpawnContext):  # type: ignore[misc]
    _process = process.SpawnProcess


@stored
class ForkServerContext(Context, context.ForkServerContext):  # type: ignore[misc]
    _process = process.ForkServerProcess


_OURS: dict[type, type[Context]] = {
    context.ForkContext: ForkContext,
    context.SpawnContext: SpawnContext,
    context.ForkServerContext: ForkServerContext,
}


def _of(method: str | None, reducers: Reducers) -> Context:
    if method is None:
        # Asking for the default outright would fix it, and `set_start_method` would then fail.
        chosen = multiprocessing.get_start_method(allow_none=True)
        method = chosen or multiprocessing.get_all_start_methods()[0]
    return _OURS[type(multiprocessing.get_context(method))](reducers)


@stored
def get_context(method: str | None = None, *, reducers: Table | None = None) -> Context:
    """A new context for `"fork"`, `"spawn"` or `"forkserver"`, or else for the default method.

    `reducers` maps types, or their names, to functions that work as `__reduce__` does.
    """
    return _of(method, Reducers(reducers))


def in_place_of(own: Any, reducers: Reducers) -> Any:
    """Our context with the start method of a standard one, or of `None`. Any other is kept."""
    if own is None or type(own) is context.DefaultContext:
        return _of(None, reducers)
    return _OURS[type(own)](reducers) if type(own) in _OURS else own
