"""Handing an epoch's batches to the loop, whether the dataset is indexed or a stream."""

from __future__ import annotations

import itertools
import os
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, replace
from time import perf_counter
from typing import TYPE_CHECKING, Any

from .._workers.driver import Death
from .in_process import InProcess
from .makers import BatchStatus
from .report import CacheStats, Incident, LoaderReport
from .task import Task
from .transfers import AHEAD, Transfers
from .workers import Workers

if TYPE_CHECKING:
    from .cache import Cached


@dataclass
class EpochSettings:
    workers: int
    #: How many batches each worker may be ahead of the loop.
    prefetch: int
    in_order: bool
    skips: bool
    is_persistent: bool


class _Failed(Exception):
    """Carries a batch's own error, after which the epoch can go on."""


class Epoch:
    def __init__(self, settings: EpochSettings) -> None:
        self._settings = settings
        self.has_ended = self.was_asked = False
        #: Why it cannot go on, if it has been closed before its end.
        self._why_closed = "it has not started"
        #: The task whose error the loop has had. It counts as done only if the loop goes on.
        self._failed: Task | None = None
        self._transfers: Transfers | None = None
        self._retried: list[Incident] = []
        self._skipped: list[Incident] = []
        self._repeated: list[Incident] = []
        self._batches, self._waited, self._waited_for_first = 0, 0.0, 0.0
        self._began = self._latest = perf_counter()
        self._final_report: LoaderReport | None = LoaderReport(workers=settings.workers)

    def progress(self) -> dict[str, Any]:
        """What the loop has had, as a part of the stored state."""
        raise NotImplementedError

    def _begin(self) -> None:
        """Is called once it has its workers."""
        raise NotImplementedError

    def _tasks(self) -> Iterator[Task]:
        """The tasks that are under way, in the order in which the loop would get them."""
        raise NotImplementedError

    def _candidates(self) -> list[Task]:
        """The tasks that the loop may get next."""
        raise NotImplementedError

    def _fill(self, leaving: Task | None = None) -> None:
        """Submits as many as the prefetch allows, once the task that is `leaving` has gone."""
        raise NotImplementedError

    def _on_death(self, task: Task, death: Death) -> None:
        """After the last try, it submits the task again, or gives it an error as its outcome."""
        raise NotImplementedError

    def _check(self, task: Task) -> None:
        """Looks at a status or a place before the loop gets it. It may submit the task again."""
        raise NotImplementedError

    def _mark_done(self, task: Task) -> None:
        raise NotImplementedError

    def _let_go(self, task: Task) -> None:
        """For one that is under way when the epoch is closed."""
        self._workers.cancel(task)

    def start(
        self, workers: Workers | InProcess, transfers: Transfers | None, caches: list[Cached]
    ) -> None:
        _started.add(self)
        self._caches = [(it, it.stats()) for it in caches]
        self._workers, self._transfers, self._why_closed = workers, transfers, ""
        self._before = workers.replaced, workers.seconds(), workers.all_time(self._began)
        self._final_report, workers.on_death = None, self._on_death
        try:
            self._begin()
        except BaseException as interruption:
            self._break_off(interruption)
            raise
        self._waited = perf_counter() - self._began

    def next(self) -> Any:
        if self.has_ended:
            raise StopIteration
        if why := self._why_closed:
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
            task, batch = found
            if not self._batches:
                self._waited_for_first = self._waited
            self._batches += 1
            # Last, so that a state which is saved after Ctrl-C has not lost this batch.
            self._mark_done(task)
            return batch
        try:
            raise error if isinstance(error, BaseException) else error.reraise()
        finally:
            del error  # Or its traceback would keep the loop's frames until a collection.

    def _next_batch(self) -> tuple[Task, Any] | None:
        if self._failed is not None:
            self._pass_over(self._failed)
            self._failed = None
        while (task := self._next_task()) is not None:
            batch, status, place = task.outcome  # type: ignore[misc]
            if (status is not None or place is not None) and not self._has_batch(task):
                continue
            if self._settings.workers:
                self._fill(task)
            if self._transfers is not None:
                batch = self._transferred(task, self._transfers)
            task.outcome, task.transfer, task.slot = (None, status, place), None, None
            return task, batch
        return None

    def _next_task(self) -> Task | None:
        """Waits until one that the loop may get has a reply."""
        if not self._settings.workers:
            self._fill()
        while candidates := self._candidates():
            for task in candidates:
                if task.outcome is not None:
                    return task
            self._wait(candidates)
        return None

    def _wait(self, candidates: list[Task]) -> None:
        self._workers.wait(candidates)

    def _has_batch(self, task: Task) -> bool:
        """For an outcome that has a status or a place. It raises the batch's error."""
        self._check(task)
        if task.outcome is None or (status := task.outcome[1]) is None:
            return task.outcome is not None
        self._note_skipped(task, status)
        if status.no_room is not None and status.error is None:
            later = sum(it.in_arena for it in self._tasks() if it.outcome is not None)
            try:
                self._workers.check_room(task, later, status.no_room)
            except MemoryError as refusal:
                status.error = refusal
        if status.error is not None:
            self._failed, error, status.error = task, status.error, None
            raise _Failed(error)
        if status.is_empty:
            self._pass_over(task)
        return not status.is_empty

    def _note_skipped(self, task: Task, status: BatchStatus) -> None:
        shard, skipped, status.skipped = self._shard_of(task), status.skipped, []
        self._skipped += (Incident(task.batch, shard, *bad) for bad in skipped)

    def _shard_of(self, task: Task) -> int | None:
        return None

    def _pass_over(self, task: Task) -> None:
        self._mark_done(task)
        if self._settings.workers:
            self._fill()

    def _transferred(self, task: Task, transfers: Transfers) -> Any:
        """Waits for its copy, and begins those of the next batches that have come."""
        for one in task, *itertools.islice(self._tasks(), AHEAD + 1):
            if one.outcome is None:
                self._workers.look(one.shard)
            if one.transfer is None and one.outcome is not None:
                batch, status, _ = one.outcome
                if status is None or not (status.is_empty or status.error):
                    one.transfer = transfers.begin(batch, one.slot)
        assert task.transfer is not None
        return transfers.finish(task.transfer)

    def _break_off(self, error: BaseException) -> None:
        """The exception may have come at any point, so nothing but the progress is trusted."""
        advice = "to have the rest, call load_state_dict(state_dict()) and iterate again"
        self.close(f"it was interrupted by {type(error).__name__}; {advice}", at_once=True)

    def close(self, why: str, at_once: bool = False) -> None:
        """Lets go of its batches, and ends the workers unless they are persistent and sound."""
        if self._why_closed:
            return
        self._final_report, self._why_closed = self.report(), why
        workers, transfers = self._workers, self._transfers
        self._transfers = self._failed = workers.on_death = None
        try:
            for task in self._tasks():
                if not at_once:
                    self._let_go(task)
                task.outcome = task.transfer = task.slot = None
        finally:
            del self._workers, self._caches
            if at_once or not self._settings.is_persistent:
                workers.close(at_once)
            if transfers is not None:
                transfers.close()

    def report(self) -> LoaderReport:
        if self._final_report is not None:
            return self._final_report
        (replaced, before, all_before), seconds = self._before, self._latest - self._began
        spent = zip(self._workers.seconds(), before, strict=True)
        loading, collating, sending = (now - then for now, then in spent)
        all_time = self._workers.all_time(self._latest) - all_before
        return LoaderReport(
            batches=self._batches,
            seconds=seconds,
            waited=min(self._waited, seconds),
            waited_for_first=self._waited_for_first,
            workers=self._settings.workers,
            prefetched=self._settings.workers * self._settings.prefetch,
            in_order=self._settings.in_order,
            loading=loading,
            collating=collating,
            sending=sending,
            idle=max(all_time - loading - collating - sending, 0.0),
            replaced=self._workers.replaced - replaced,
            retried=tuple(self._retried),
            skipped=tuple(self._skipped),
            repeated=tuple(self._repeated),
            caches=tuple(_since(then, it.stats()) for it, then in self._caches),
        )


def _since(then: CacheStats, now: CacheStats) -> CacheStats:
    return replace(now, hits=now.hits - then.hits, misses=now.misses - then.misses)


def _after_fork() -> None:
    for epoch in _started:
        epoch._why_closed = epoch._why_closed or "it belongs to another process"


_started: weakref.WeakSet[Epoch] = weakref.WeakSet()
os.register_at_fork(after_in_child=_after_fork)
