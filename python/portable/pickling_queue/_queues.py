"""The standard queues, which pickle as `put` is called."""

from __future__ import annotations

import contextlib
import multiprocessing
import queue
import time
from collections.abc import Iterable
from multiprocessing import queues, synchronize
from typing import Any, Self

from ._errors import DecodeError
from ._snapshots import Snapshot
from ._unavailable import absent, function, refuse


def _or_default(ctx: Any) -> Any:
    """The locks of this one can be passed on under any start method."""
    return ctx or multiprocessing.get_context("spawn")


class _Face:
    """What the native queues have in common, besides the standard methods."""

    get_async, put_async = absent("get_async"), absent("put_async")
    shutdown, register, fileno = absent("shutdown"), absent("register"), absent("fileno")
    stats, id, __aiter__ = absent("stats"), absent("id"), function("Queue's `async for`")

    def __class_getitem__(cls, _: object) -> type[Self]:
        return cls


class Queue(_Face, queues.Queue):  # type: ignore[type-arg]
    """`multiprocessing.Queue`, with `put_many` and `get_many`."""

    create, open = staticmethod(function("Queue.create")), staticmethod(function("Queue.open"))
    unlink = absent("unlink")

    def __init__(
        self, maxsize: int = 0, *, ctx: Any = None, capacity_bytes: Any = None, reducers: Any = None
    ) -> None:
        refuse("a queue", capacity_bytes=capacity_bytes is not None, reducers=reducers)
        super().__init__(maxsize, ctx=_or_default(ctx))

    def put(self, obj: Any, block: bool = True, timeout: float | None = None) -> None:
        super().put(Snapshot(obj), block, timeout)

    def put_many(
        self, objs: Iterable[Any], block: bool = True, timeout: float | None = None
    ) -> None:
        deadline = None if timeout is None else time.monotonic() + timeout
        for sent, snapshot in enumerate([*map(Snapshot, objs)]):
            try:
                super().put(snapshot, block, deadline and max(deadline - time.monotonic(), 0))
            except Exception as error:
                vars(error)["sent"] = sent
                raise

    def get_many(
        self, limit: int = 1024, block: bool = True, timeout: float | None = None
    ) -> list[Any]:
        if limit < 1:
            raise ValueError(f"limit must be at least 1, not {limit}")
        items = [self.get(block, timeout)]
        try:
            with contextlib.suppress(queue.Empty):
                while len(items) < limit:
                    items.append(self.get_nowait())
        except Exception as error:
            raise DecodeError(f"a message does not decode: {error!r}", items) from error
        return items


class JoinableQueue(Queue, queues.JoinableQueue):  # type: ignore[type-arg]
    """`multiprocessing.JoinableQueue`, with `put_many` and `get_many`."""


class SimpleQueue(_Face, queues.SimpleQueue):  # type: ignore[type-arg, misc]
    """`multiprocessing.SimpleQueue`."""

    put_many, get_many = absent("put_many"), absent("get_many")

    def __init__(self, *, ctx: Any = None, reducers: Any = None, **options: Any) -> None:
        refuse("a queue", reducers=reducers, **dict.fromkeys(options, True))
        super().__init__(ctx=_or_default(ctx))

    def put(self, obj: Any) -> None:
        super().put(Snapshot(obj))


class Event(synchronize.Event):
    """`multiprocessing.Event`."""

    def __init__(self) -> None:
        super().__init__(ctx=_or_default(None))
