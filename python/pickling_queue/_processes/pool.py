"""The standard pool, in which a dead worker's task fails rather than be waited for for ever.

Tasks are numbered in the order of their queue. Each worker has a *note* in shared memory, and the
queue writes a task's number there before it lets the worker take that. So when a worker ends, its
note names the one task that may be lost. It is not, if it is still in the queue or in a live
worker's note. Otherwise a failure is sent after all the results so far, and counts if none of those
was the task's.
"""

from __future__ import annotations

import multiprocessing.pool
from typing import Any

from .._errors import WorkerDied
from .._native import Block
from .._pickling import main_module
from .._pickling.decoder import decode
from .._pickling.encoder import Encoder
from .._pickling.handover import Shared
from .._pickling.redefined import Inherited, RedefiningEncoder
from .._queues.simple import SimpleQueue
from .process import how_it_ended

# A note has a number's remainder by this, plus one. Zero is for a worker that has taken nothing.
_WRAP = 1 << 31


class Pool(multiprocessing.pool.Pool):
    _ctx: Any

    def _setup_queues(self) -> None:
        tasks, results = self._ctx.SimpleQueue(), self._ctx.SimpleQueue()
        if self._ctx._name == "fork" and not main_module.is_importable():
            tasks = _NotebookTasks(self._ctx)
        # The pool's threads are given these. None may refer to the pool, or it is never collected.
        workers = _Workers(tasks, results)
        vars(self).update(
            _inqueue=tasks,
            _outqueue=results,
            _pool=workers,
            _quick_put=workers.send,
            _quick_get=workers.receive,
            Process=workers.new,
        )


class _NotebookTasks(SimpleQueue[Any]):
    def __init__(self, ctx: Any) -> None:
        super().__init__(ctx=ctx)
        self._inherited = Inherited()

    def _new_encoder(self) -> Encoder:
        return RedefiningEncoder(self._channel, self._reducers, self._inherited)


class _Workers(list[Any]):
    """The pool's list of workers, from which it deletes each that has ended."""

    def __init__(self, tasks: SimpleQueue[Any], results: SimpleQueue[Any]) -> None:
        self._tasks, self._results, self._sent = tasks, results, 0
        self._writer, self._reader = tasks._writer, results._reader
        self._notes: dict[object, memoryview] = {}
        #: The number of each task that has no result yet, by its job and its index in that.
        self._pending: dict[tuple[int, int], int] = {}

    def new(self, ctx: Any, target: Any, args: tuple[Any, ...]) -> Any:
        (note := memoryview(block := Block.shared(4)).cast("I"))[0] = 0
        worker = ctx.Process(target=target, args=(_NotedTasks(args[0], Shared(block)), *args[1:]))
        self._notes[worker] = note
        return worker

    def send(self, task: Any) -> None:
        """Only one thread calls this, so it knows each task's number."""
        key = task and task[:2]
        try:
            if key:
                self._pending[key] = self._sent
            self._writer.send(task)
        except BaseException:
            self._pending.pop(key, None)
            raise
        self._sent += 1

    def receive(self) -> Any:
        while (result := self._reader.recv()) and self._pending.pop(result[:2], None) is None:
            pass  # The failure of a task that had its result after all.
        return result

    def __delitem__(self, index: Any) -> None:
        worker = self[index]
        super().__delitem__(index)
        # Read in this order, since a task moves from the queue to a note, and then to the results.
        taken, note = self._tasks._channel.taken(), self._notes.pop(worker)[0]
        if any(other[0] == note for other in self._notes.values()):
            return
        for key, number in self._pending.copy().items():
            if number % _WRAP + 1 == note and number < taken:
                why = f"process {worker.pid} {how_it_ended(worker.exitcode)}"
                error = WorkerDied(f"job {key[0]} failed: {why}", worker.pid, worker.exitcode)
                self._results._put((*key, (False, error)), None, True)


class _NotedTasks:
    """What the standard worker needs of its queue of tasks."""

    def __init__(self, queue: SimpleQueue[Any], note: Shared) -> None:
        self._queue, self._note = queue, note

    def get(self) -> Any:
        return decode(self._queue._channel.get_noting(self._note.block))

    @property
    def _writer(self) -> Any:
        return self._queue._writer
