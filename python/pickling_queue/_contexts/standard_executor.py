"""Keeping memory shared on its way through `ProcessPoolExecutor(mp_context=ours)`.

That executor makes its own queue of jobs, whose pickler would copy such memory. So the arrays and
storages that lie in it are taken out of each job, and travel on one of our queues beside it.
"""

from __future__ import annotations

import io
import pickle
from multiprocessing.reduction import ForkingPickler
from typing import Any

from .._adapters import derives_from
from .._native import find_shared, has_shared
from .._pickling import handover
from .._private import stdlib
from .._private.stdlib import CallItem, SafeQueue
from .._processes.process import Process
from .._queues.queue import Queue


def before_start(process: Process) -> None:
    """The executor starts its first worker before it sends its first job."""
    if type(jobs := next(iter(stdlib.target_of(process).args), None)) is SafeQueue:
        vars(jobs)["_beside"], jobs.__class__ = Queue(), _Jobs


class _Jobs(SafeQueue):  # type: ignore[misc]
    _beside: Queue[list[object]]

    def __getstate__(self) -> Any:
        return super().__getstate__(), self._beside

    def __setstate__(self, state: Any) -> None:
        standard, self._beside = state
        super().__setstate__(standard)

    def put(self, obj: Any, block: bool = True, timeout: float | None = None) -> None:
        job: Any = obj and _Job(obj, self._beside)
        super().put(job, block, timeout)

    def get(self: Any, block: bool = True, timeout: float | None = None) -> Any:
        """A worker always waits. It reads both queues under one lock, so they stay in step."""
        with self._rlock:
            data, has_shared_parts = pickle.loads(self._recv_bytes()) or (None, False)
            shared = self._beside.get() if has_shared_parts else []
        self._sem.release()
        return data and handover.loads(data, shared)


class _Job(CallItem):  # type: ignore[misc]
    """The executor fails a job that cannot be pickled only if it is of this class."""

    def __init__(self, job: Any, beside: Queue[list[object]]) -> None:
        self.work_id, self._job, self._beside = job.work_id, job, beside

    def __reduce__(self) -> Any:
        file, shared = io.BytesIO(), list[object]()
        (_Pickler(file, shared) if has_shared() else ForkingPickler(file)).dump(self._job)
        if shared:
            self._beside.put(shared)
        return tuple, ([file.getvalue(), bool(shared)],)


class _Pickler(ForkingPickler):
    def __init__(self, file: io.BytesIO, shared: list[object]) -> None:
        super().__init__(file)
        self._shared = shared

    def reducer_override(self, obj: Any) -> Any:
        if not _is_shared(obj):
            return NotImplemented
        self._shared.append(obj)
        return handover.deferred, (len(self._shared) - 1,)


def _is_shared(obj: Any) -> bool:
    if derives_from(type(obj), "numpy", "ndarray"):
        return find_shared(obj.ctypes.data) is not None
    is_storage = derives_from(type(obj), "torch.storage", "UntypedStorage")
    return is_storage and obj.device.type == "cpu" and find_shared(obj.data_ptr()) is not None
