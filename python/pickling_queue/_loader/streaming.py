"""An epoch of a stream. Each worker reads one shard, and a new worker replays its shard."""

from __future__ import annotations

import copy
import itertools
import warnings
from collections import deque
from collections.abc import Iterator
from typing import Any

from .epoch import Epoch, Terms
from .makers import Pass, Remarks
from .report import Incident
from .task import Loss, Task

_tokens = itertools.count()


class _Shard:
    def __init__(self, number: int, done: dict[str, Any], pipe_seed: int | None) -> None:
        #: What the loop has had of it, as it is stored. It is replaced whole, and never changed.
        self.number, self.done = number, done
        # A replay starts where this pass does, since a stream's own state may not be exact.
        start = 0 if done["state"] is None else done["state_after"]
        self.current = Pass(next(_tokens), start, done["state"], pipe_seed)
        self.tasks: deque[Task] = deque()


#: The batches that the loop has had, whether those are all, and the first's fingerprint. Then the
#: stream's own state, if it keeps one, and after how many batches that was taken.
FRESH_SHARD = {"taken": 0, "has_ended": False, "digest": None, "state": None, "state_after": 0}


class StreamEpoch(Epoch):
    def __init__(
        self, terms: Terms, pipe_seed: int | None, progress: dict[str, Any] | None
    ) -> None:
        super().__init__(terms)
        progress = progress or {"turn": 0, "shards": [FRESH_SHARD] * max(terms.workers, 1)}
        self._shards = [_Shard(*it, pipe_seed) for it in enumerate(progress["shards"])]
        self._turn: int = progress["turn"]

    def progress(self) -> dict[str, Any]:
        return {"turn": self._turn, "shards": [copy.deepcopy(it.done) for it in self._shards]}

    def batches_done(self) -> int:
        return sum(shard.done["taken"] for shard in self._shards)

    def _in_turn(self) -> Iterator[_Shard]:
        count = len(self._shards)
        shards = (self._shards[at % count] for at in range(self._turn, self._turn + count))
        return (shard for shard in shards if shard.tasks)

    def _tasks(self) -> Iterator[Task]:
        rounds = itertools.zip_longest(*(shard.tasks for shard in self._in_turn()))
        return (task for tasks in rounds for task in tasks if task is not None)

    def _candidates(self) -> list[Task]:
        heads = (shard.tasks[0] for shard in self._in_turn())
        return list(itertools.islice(heads, 1) if self._terms.in_order else heads)

    def _shard_of(self, task: Task) -> int:
        return task.shard

    def _fill(self, leaving: Task | None = None) -> None:
        window = max(self._terms.prefetch, 1) + (leaving is not None)
        for shard in self._shards if leaving is None else [self._shards[leaving.shard]]:
            while len(shard.tasks) < window and not shard.done["has_ended"]:
                shard.tasks.append(Task(shard.done["taken"] + len(shard.tasks), shard.number))
                self._submit(shard.tasks[-1])

    def _submit(self, task: Task) -> None:
        shard = self._shards[task.shard]
        details = shard.current, shard.done["taken"], shard.done["digest"]
        self._workers.submit(task, (task.batch, self._terms.seed, *details))

    def _recover(self, task: Task, loss: Loss) -> None:
        tries, tasks = task.count_death(0), self._shards[task.shard].tasks
        later = [it for it in tasks if it.batch > task.batch and it.outcome is None]
        for other in later:
            self._workers.cancel(other)
        if tries > self._terms.retries:
            # Every replay would come to the same place, so the shard ends here.
            error = loss.as_error(f"batch {task.batch} of shard {task.shard}", tries)
            task.outcome = None, Remarks(error=error, is_empty=True)
            return
        self._retried.append(Incident(task.batch, task.shard, None, str(loss)))
        for one in task, *later:
            self._submit(one)

    def _read_remarks(self, task: Task, remarks: Remarks) -> None:
        if remarks.differs:
            warnings.warn(
                f"shard {task.shard} of the stream began differently when it was read again, so "
                "samples may be repeated or missed; let it take its random numbers from torch, "
                "numpy.random or random, or give it state_dict and load_state_dict",
                RuntimeWarning,
                stacklevel=6,
            )

    def _mark_done(self, task: Task, remarks: Remarks | None) -> None:
        shard, remarks = self._shards[task.shard], remarks or Remarks()
        changes: dict[str, Any] = {} if remarks.is_empty else {"taken": task.batch + 1}
        shard.tasks.popleft()
        if remarks.is_empty or remarks.is_last:
            changes["has_ended"] = True
            while shard.tasks:
                self._workers.cancel(shard.tasks.pop())
        if remarks.digest is not None:
            changes["digest"] = remarks.digest
        if remarks.state is not None:
            changes |= {"state": remarks.state, "state_after": task.batch + 1}
        shard.done, self._turn = shard.done | changes, (task.shard + 1) % len(self._shards)
