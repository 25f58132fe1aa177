"""Handing an epoch's batches to the loop, whether the dataset is indexed or a stream."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from .makers import Remarks
from .report import Incident, LoaderReport
from .task import Loss, Task
from .transfers import AHEAD, Transfers
from .workers import Here, Workers


@dataclass
class Terms:
    """How an epoch is to be run."""

    #: The random streams of its batches follow from this.
    seed: int
    workers: int
    #: How many batches each worker may be ahead of the loop.
    prefetch: int
    in_order: bool
    retries: int
    skips: bool
    is_persistent: bool


class _Failed(Exception):
    """Carries a batch's own error, after which the epoch can go on."""


class Epoch:
    def __init__(self, terms: Terms) -> None:
        self._terms, self._pid = terms, os.getpid()
        self.has_ended = self.was_asked = False
        #: Why it cannot go on, if it has been closed before its end.
        self._why_closed = "it has not started"
        #: The task whose error the loop has had. It counts as done only if the loop goes on.
        self._failed: Task | None = None
        self._transfers: Transfers | None = None
        self._retried: list[Incident] = []
        self._skipped: list[Incident] = []
        self._batches, self._waited, self._waited_for_first = 0, 0.0, 0.0
        self._began = self._latest = perf_counter()
        self._final_report: LoaderReport | None = LoaderReport(workers=terms.workers)

    def progress(self) -> dict[str, Any]:
        """What the loop has had, as a part of the stored state."""
        raise NotImplementedError

    def batches_done(self) -> int:
        """How many the loop has had or passed over, those before a resume included."""
        raise NotImplementedError

    def _tasks(self) -> Iterator[Task]:
        """Those that are under way, in the order in which the loop would get them."""
        raise NotImplementedError

    def _candidates(self) -> list[Task]:
        """Those that the loop may get next."""
        raise NotImplementedError

    def _fill(self, leaving: Task | None = None) -> None:
        """Submits as many as the prefetch allows, once the task that is `leaving` has gone."""
        raise NotImplementedError

    def _recover(self, task: Task, loss: Loss) -> None:
        """Submits it again, or gives it an error as its outcome."""
        raise NotImplementedError

    def _read_remarks(self, task: Task, remarks: Remarks) -> None:
        """Acts on what only this kind of epoch knows of. It may submit the task again."""
        raise NotImplementedError

    def _mark_done(self, task: Task, remarks: Remarks | None) -> None:
        raise NotImplementedError

    def start(self, workers: Workers | Here, transfers: Transfers | None) -> None:
        self._workers, self._transfers, self._why_closed = workers, transfers, ""
        self._before = workers.replaced, workers.activity.seconds()
        self._final_report, workers.on_loss = None, self._recover
        try:
            if self._terms.workers:
                self._fill()
        except BaseException as interruption:
            self._break_off(interruption)
            raise
        self._waited = perf_counter() - self._began

    def next(self) -> Any:
        if self.has_ended:
            raise StopIteration
        if self._why_closed or self._pid != os.getpid():
            why = self._why_closed or "it belongs to another process"
            raise RuntimeError(f"this epoch of the DataLoader cannot go on, since {why}")
        began, self.was_asked = perf_counter(), True
        try:
            found = self._next_batch()
        except _Failed as failed:
            error = failed.args[0]
        except BaseException as interruption:
            self._break_off(interruption)
            raise
        else:
            self._latest = perf_counter()
            self._waited += self._latest - began
            if found is None:
                self.close("it has ended")
                # Only now, since after Ctrl-C meanwhile the loop has not left this epoch.
                self.has_ended = True
                raise StopIteration
            task, batch, remarks = found
            if not self._batches:
                self._waited_for_first = self._waited
            self._batches += 1
            # Last, so that a state which is saved after Ctrl-C has not lost this batch.
            self._mark_done(task, remarks)
            return batch
        try:
            raise error if isinstance(error, BaseException) else error.reraise()
        finally:
            del error  # Or its traceback would keep the loop's frames until a collection.

    def _next_batch(self) -> tuple[Task, Any, Remarks | None] | None:
        if self._failed is not None:
            self._pass_over(self._failed)
            self._failed = None
        while (task := self._next_task()) is not None:
            assert task.outcome is not None
            batch, remarks = task.outcome
            if remarks is not None and not self._has_batch(task, remarks):
                continue
            if self._terms.workers:
                self._fill(leaving=task)
            if self._transfers is not None:
                batch = self._transferred(task, self._transfers)
            task.outcome = task.transfer = task.slot = None
            return task, batch, remarks
        return None

    def _next_task(self) -> Task | None:
        """Waits until one that the loop may get has a reply."""
        if not self._terms.workers:
            self._fill()
        while candidates := self._candidates():
            for task in candidates:
                if task.outcome is not None:
                    return task
            self._workers.wait(candidates)
        return None

    def _has_batch(self, task: Task, remarks: Remarks) -> bool:
        shard = self._shard_of(task)
        self._skipped += (Incident(task.batch, shard, *bad) for bad in remarks.skipped)
        if remarks.no_room is not None and remarks.error is None:
            later = sum(it.arena_bytes for it in self._tasks() if it.outcome is not None)
            try:
                self._workers.check_room(task, later, remarks.no_room)
            except MemoryError as refusal:
                remarks.error = refusal
        self._read_remarks(task, remarks)
        if remarks.error is not None:
            self._failed, error, remarks.error = task, remarks.error, None
            raise _Failed(error)
        if remarks.is_empty and task.outcome is not None:
            self._pass_over(task)
        return not remarks.is_empty

    def _shard_of(self, task: Task) -> int | None:
        return None

    def _pass_over(self, task: Task) -> None:
        assert task.outcome is not None
        self._mark_done(task, task.outcome[1])
        if self._terms.workers:
            self._fill()

    def _transferred(self, task: Task, transfers: Transfers) -> Any:
        """Waits for its copy, and begins those of the next batches that have come."""
        for one in task, *itertools.islice(self._tasks(), AHEAD + 1):
            if one.outcome is None:
                self._workers.look(one.shard)
            if one.transfer is None and one.outcome is not None:
                batch, remarks = one.outcome
                if remarks is None or not (remarks.is_empty or remarks.error):
                    one.transfer = transfers.begin(batch, one.slot)
        assert task.transfer is not None
        return transfers.finish(task.transfer)

    def _break_off(self, error: BaseException) -> None:
        """The exception may have come at any point, so nothing but the progress is trusted."""
        advice = "to have the rest, call load_state_dict(state_dict()) and iterate again"
        self.close(f"it was interrupted by {type(error).__name__}; {advice}", at_once=True)

    def close(self, why: str, at_once: bool = False) -> None:
        """Lets go of its batches, and ends the workers unless they are persistent and sound."""
        if self._why_closed or self._pid != os.getpid():
            return
        self._final_report, self._why_closed = self.report(), why
        workers, transfers = self._workers, self._transfers
        del self._workers
        self._transfers = self._failed = workers.on_loss = None
        try:
            for task in self._tasks():
                task.outcome = task.transfer = task.slot = None
                if not at_once:
                    workers.cancel(task)
        finally:
            if at_once or not self._terms.is_persistent:
                workers.close(at_once)
            if transfers is not None:
                transfers.close()

    def report(self) -> LoaderReport:
        if self._final_report is not None:
            return self._final_report
        (replaced, before), seconds = self._before, self._latest - self._began
        spent = zip(self._workers.activity.seconds(), before, strict=True)
        loading, collating, sending = (now - then for now, then in spent)
        return LoaderReport(
            batches=self._batches,
            seconds=seconds,
            waited=min(self._waited, seconds),
            waited_for_first=self._waited_for_first,
            workers=self._terms.workers,
            loading=loading,
            collating=collating,
            sending=sending,
            idle=max(seconds * self._terms.workers - loading - collating - sending, 0.0),
            replaced=self._workers.replaced - replaced,
            retried=tuple(self._retried),
            skipped=tuple(self._skipped),
        )
