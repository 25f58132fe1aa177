"""Contexts, which hand our queues and processes to pools, executors and loaders."""

from __future__ import annotations

import functools
import multiprocessing
from multiprocessing import context
from typing import Any, ClassVar

from . import _event, _process, _queue
from ._reducers import Reducer, Reducers, Table


class Context(context.BaseContext):
    """A `multiprocessing` context. `get_context` makes one."""

    __module__ = "pickling_queue"

    _name: str
    _process: ClassVar[type[_process.Process]]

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
    ) -> _queue.Queue[Any]:
        return _queue.Queue(maxsize, ctx=self, capacity_bytes=capacity_bytes, reducers=reducers)

    def JoinableQueue(  # type: ignore[override]
        self, maxsize: int = 0, *, capacity_bytes: int | None = None, reducers: Table | None = None
    ) -> _queue.JoinableQueue[Any]:
        return _queue.JoinableQueue(
            maxsize, ctx=self, capacity_bytes=capacity_bytes, reducers=reducers
        )

    def SimpleQueue(  # type: ignore[override]
        self, *, capacity_bytes: int | None = _queue.SIMPLE_BYTES, reducers: Table | None = None
    ) -> _queue.SimpleQueue[Any]:
        return _queue.SimpleQueue(ctx=self, capacity_bytes=capacity_bytes, reducers=reducers)

    def Event(self) -> _event.Event:  # type: ignore[override]
        return _event.Event()

    def __reduce__(self) -> Any:
        return type(self), (self._reducers,)


class ForkContext(Context, context.ForkContext):  # type: ignore[misc]
    _process = _process.ForkProcess


class SpawnContext(Context, context.SpawnContext):  # type: ignore[misc]
    _process = _process.SpawnProcess


class ForkServerContext(Context, context.ForkServerContext):  # type: ignore[misc]
    _process = _process.ForkServerProcess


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


def get_context(method: str | None = None, *, reducers: Table | None = None) -> Context:
    """A new context for `"fork"`, `"spawn"` or `"forkserver"`, or else for the default method.

    `reducers` maps types, or their names, to functions that work as `__reduce__` does.
    """
    return _of(method, Reducers(reducers))


def install(*, reducers: Table | None = None) -> None:
    """Gives our context to every DataLoader that has workers and a default or named start method.

    This is for frameworks that build their own loaders. It imports torch.
    """
    from . import _loader

    table = Reducers(reducers)

    def choose(own: Any) -> Any:
        if own is None or type(own) is context.DefaultContext:
            return _of(None, table)
        return _OURS[type(own)](table) if type(own) in _OURS else own

    _loader.install(choose)
