"""joblib's tasks on an `Executor`. This module imports joblib."""

from __future__ import annotations

import functools
import os
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from joblib._parallel_backends import (
    AutoBatchingMixin,
    FallbackToBackend,
    LokyBackend,
    ParallelBackendBase,
    SequentialBackend,
)

from .._adapters import Memory
from .._native import Block, Channel
from .._pickling.encoder import Encoder
from .._pickling.reducers import Reducers
from .driver import Driver
from .executor import Executor
from .future import Future
from .interpreter import Interpreter

#: From this size, an array is copied once for all the tasks of a call.
_SENT_ONCE_FROM = 256 << 10


@dataclass
class _Snapshot:
    #: Its callback forgets the snapshot when the array goes.
    source: weakref.ref[Any]
    block: Block | None = None
    uses: int = 0


class _Task:
    """A batch of calls, with the snapshots of its `Parallel` call by the `id` of their source."""

    def __init__(self, calls: Callable[[], Any], snapshots: dict[int, _Snapshot]) -> None:
        self.calls, self.snapshots = calls, snapshots
        self.used: list[_Snapshot] = []

    def release(self, _: object) -> None:
        """Lets go of what no other task has used, or a call would hold a copy of all its inputs."""
        for snapshot in self.used:
            if snapshot.uses == 1:
                snapshot.block = None
        del self.used, self.calls


class _TaskEncoder(Encoder):
    def __init__(self, channel: Channel, reducers: Reducers) -> None:
        super().__init__(channel, reducers)
        self._allocate = channel.allocate
        self._task: _Task | None = None

    def encode(self, obj: Any, deadline: float | None) -> Any:
        task, args, kwargs = obj
        self._task = task
        try:
            return super().encode((task.calls, args, kwargs), deadline)
        finally:
            self._task = None

    def snapshot(self, source: object, size: int, fill: Callable[[Memory], None]) -> object:
        if self._task is None or size < _SENT_ONCE_FROM:
            return super().snapshot(source, size, fill)
        snapshots, key = self._task.snapshots, id(source)
        if (snapshot := snapshots.get(key)) is None:
            forget = weakref.ref(source, lambda _: snapshots.pop(key, None))
            snapshot = snapshots[key] = _Snapshot(forget)
        snapshot.uses += 1
        self._task.used.append(snapshot)
        if (block := snapshot.block) is None:
            fill(block := self._allocate(size, None))
            snapshot.block = block
        return self.handle(block)


class _Workers(Executor):
    def __init__(self, count: int, environment: dict[str, str]) -> None:
        super().__init__(count)
        self.wanted = count, environment
        self._options.sends_main, self._options.thread_limits = True, {}

    def _new_driver(self) -> Driver:
        return Driver(self._options, functools.partial(Interpreter, self.wanted[1]), _TaskEncoder)


_lock = threading.Lock()
_kept: list[_Workers] = []


def _workers_for(count: int, environment: dict[str, str]) -> _Workers:
    """The last call's, if they suit. Others shut down once no call has them."""
    with _lock:
        driver = _kept[0]._driver if _kept else None
        is_usable = driver is None or (driver.pid == os.getpid() and not driver.is_closed)
        if not _kept or _kept[0].wanted != (count, environment) or not is_usable:
            _kept[:] = [_Workers(count, environment)]
        return _kept[0]


class Backend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    """It takes from joblib's default how many jobs to use, how to batch them, and how to nest."""

    supports_retrieve_callback = supports_inner_max_num_threads = True
    effective_n_jobs = LokyBackend.effective_n_jobs

    def configure(self, n_jobs: int | None = 1, parallel: Any = None, **_: Any) -> int:
        count: int = self.effective_n_jobs(n_jobs)
        if count == 1:
            raise FallbackToBackend(SequentialBackend(nesting_level=self.nesting_level))
        self._executor: _Workers | None = _workers_for(count, self._prepare_worker_env(count))
        self._futures: set[Future[Any]] = set()
        self._snapshots: dict[int, _Snapshot] = {}
        self.parallel = parallel
        return count

    def start_call(self) -> None:
        self._snapshots = {}

    def stop_call(self) -> None:
        self._snapshots.clear()

    def submit(self, func: Any, callback: Any = None) -> Future[Any]:
        assert self._executor is not None
        task = _Task(func, self._snapshots)
        future = self._executor._submit((task, (), None), 1, None)
        future.add_done_callback(task.release)
        self._futures.add(future)
        future.add_done_callback(self._futures.discard)
        if callback is not None:
            future.add_done_callback(callback)
        return future

    def retrieve_result_callback(self, future: Future[Any]) -> Any:
        return future.result()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        # Those that wait go first, or a worker that is spared would start one.
        for stop in Future.cancel, Future.kill:
            for future in list(self._futures):
                stop(future)

    def terminate(self) -> None:
        self._executor = None
        self._snapshots.clear()
        self.reset_batch_stats()
