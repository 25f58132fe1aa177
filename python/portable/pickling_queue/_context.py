"""A standard context with our queues, and the ways to give that to other libraries."""

from __future__ import annotations

import importlib.util
import multiprocessing
from multiprocessing import context
from typing import Any

from . import _queues
from ._unavailable import absent, refuse

NAME = "pickling_queue"


class Context(context.BaseContext):
    """The standard context of a start `method`."""

    register = absent("register")

    def __init__(self, method: str) -> None:
        standard: Any = multiprocessing.get_context(method)
        self._name, self.Process = standard.get_start_method(), standard.Process

    def get_context(self, method: str | None = None) -> Context:  # type: ignore[override]
        return self if method is None else get_context(method)

    def Queue(self, maxsize: int = 0, **options: Any) -> _queues.Queue:
        return _queues.Queue(maxsize, ctx=self, **options)

    def JoinableQueue(self, maxsize: int = 0, **options: Any) -> _queues.JoinableQueue:
        return _queues.JoinableQueue(maxsize, ctx=self, **options)

    def SimpleQueue(self, **options: Any) -> _queues.SimpleQueue:
        return _queues.SimpleQueue(ctx=self, **options)

    def Event(self) -> _queues.Event:
        return _queues.Event()


def get_context(method: str | None = None, *, reducers: Any = None) -> Context:
    """A context for a start `method`, which is by default `multiprocessing`'s."""
    refuse("a context", reducers=reducers)
    if method is None or method == NAME:
        # Asking for the default outright would fix it, and `set_start_method` would then fail.
        chosen = multiprocessing.get_start_method(allow_none=True)
        method = chosen or multiprocessing.get_all_start_methods()[0]
    return Context(method)


def install(*, reducers: Any = None, loader: bool = False) -> None:
    """Makes `"pickling_queue"` the name of a start method. Loaders keep their standard workers."""
    refuse("install", reducers=reducers, loader=loader)
    vars(context)["_concrete_contexts"][NAME] = get_context()
    if importlib.util.find_spec("torch") is not None:
        import torch.multiprocessing

        # A loader takes only the names in this list.
        if NAME not in (methods := torch.multiprocessing.get_all_start_methods()):
            vars(torch.multiprocessing)["get_all_start_methods"] = lambda: [*methods, NAME]


def register_joblib() -> None:
    """Makes `"pickling_queue"` another name of joblib's default backend."""
    import joblib

    joblib.register_parallel_backend(NAME, joblib.parallel.LokyBackend)
