"""The thread that copies an epoch's batches.

A `ThreadPoolExecutor` would refuse work once the main thread has ended, though a loop may go on.
"""

from __future__ import annotations

import atexit
import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch


class CopyingThread(threading.Thread):
    def __init__(self, set_up: Callable[[], None]) -> None:
        super().__init__(name="pq.DataLoader", daemon=True)
        self._set_up, self._is_closed = set_up, False
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]
        self._calls = queue.SimpleQueue()

    def submit(self, call: Callable[[], Any]) -> Future[Any]:
        if self.ident is None:
            # This fixes the calling thread's count, which would otherwise follow the new one's.
            torch.get_num_threads()
            _started.add(self)
            self.start()
        self._calls.put((future := Future[Any](), call))
        return future

    def close(self) -> None:
        """Closing does not wait, since a collection may close an epoch on this very thread."""
        self._is_closed = True
        self._calls.put(None)

    def run(self) -> None:
        torch.set_num_threads(1)  # As in torch's own pinning thread: the workers need the cores.
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        """A call for each batch, so that the thread holds nothing of one as it waits."""
        if (entry := self._calls.get()) is None:
            return False
        future, call = entry
        if self._is_closed:
            future.cancel()
            return True
        try:
            self._set_up()
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)
            del future, entry  # The traceback would tie them in a cycle.
        return True


_started: weakref.WeakSet[CopyingThread] = weakref.WeakSet()


@atexit.register
def _end_all() -> None:
    """Python would end a daemon thread inside torch, which aborts the process."""
    for thread in list(_started):
        thread.close()
        if thread.is_alive():
            thread.join()
