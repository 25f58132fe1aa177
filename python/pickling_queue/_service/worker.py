"""What a service's worker runs: `construct` as its initializer, and the other three as jobs."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .._native import Block, Seat
from .._workers import worker
from .batching import rule_of
from .credit import Credit

_instance: Any = None
_runner: Runner
_END = object()


class Runner(worker.Runner):
    def __init__(self, seat: Seat, worker_args: worker.WorkerArgs) -> None:
        global _runner
        super().__init__(seat, worker_args)
        _runner = self

    def send_items(self, start: Callable[[], Any], credit: Credit, timeout: float) -> None:
        """Each item is a notice, and has the whole timeout. Waiting for the reader has no limit."""
        if credit.has_left():
            return
        if not isinstance(items := start(), Iterator):
            raise TypeError(f"to stream, a method must yield; it returned {type(items).__name__}")
        with contextlib.ExitStack() as stack:
            if hasattr(items, "close"):
                stack.callback(items.close)
            sent = 0
            while credit.wait_for_room(sent, self._seat.restart_clock, timeout):
                if (item := next(items, _END)) is _END:
                    break
                self.send_each([item])
                sent += 1
                del item

    def send_each(self, items: Iterable[object]) -> None:
        if self._seat.is_inherited():
            sys.exit()  # The method forked, and this is its child.
        for item in items:
            self.notify(item)


def construct(kind: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    global _instance
    _instance = kind(*args, **kwargs)


def call(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if rule_of(method := getattr(_instance, name)):
        raise TypeError(f"{name} is under pq.batched, so it must be a method of the class itself")
    return method(*args, **kwargs)


def call_with_batch(name: str, snapshots: list[Any]) -> None:
    """Each result is a notice of its own, so that no two callers get the same object."""
    results = getattr(_instance, name)([worker.opened(it)[0] for it in snapshots])
    # A dict, a text or a pair of outputs may have the right length too.
    if not isinstance(results, list) and not hasattr(results, "__dlpack__"):
        raise TypeError(f"{name} must return a list of results, not {type(results).__name__}")
    if len(results) != len(snapshots):
        raise ValueError(f"{name} returned {len(results)} results for {len(snapshots)} calls")
    _runner.send_each(results)


def stream(credit: Block, timeout: float | None, *arguments: Any) -> None:
    _runner.send_items(lambda: call(*arguments), Credit(credit), timeout or math.inf)
