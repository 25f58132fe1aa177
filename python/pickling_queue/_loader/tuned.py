"""An epoch with `num_workers="auto"`: it measures for the tuner, and does what that decides."""

from __future__ import annotations

from dataclasses import replace
from time import perf_counter
from typing import Any, NamedTuple

from . import budget
from .indexed import IndexedEpoch
from .report import LoaderReport
from .task import Task
from .tuner import FURTHEST, Period, Tuner
from .workers import Workers

#: The kernel counts a process's time in hundredths of a second.
_SHORTEST_PERIOD = 0.1
_LOOK_FOR_WORKERS_EVERY = 0.01

STREAM_NEEDS_A_NUMBER = (
    'num_workers="auto" is for an indexed dataset. The batches of a stream depend on the number of '
    "workers, so give a number"
)


class AutoWorkers(int):
    """What `num_workers` is after `"auto"`: the most that there may be.

    Frameworks compute with that attribute, and give it to the copies that they make of a loader.
    """

    def __new__(cls) -> AutoWorkers:
        return super().__new__(cls, budget.most_workers())

    def __reduce__(self) -> Any:
        return AutoWorkers, ()


class _Totals(NamedTuple):
    """A period is the difference of two of these, if they have the same workers."""

    pids: list[int]
    figures: Period


class TunedEpoch(IndexedEpoch):
    _workers: Workers

    def __init__(self, tuner: Tuner, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._tuner, self._submitted, self._starved = tuner, 0, 0.0
        self._period_began: _Totals | None = None
        self._next_look = 0.0

    def _fill(self, leaving: Task | None = None) -> None:
        if leaving is not None:
            self._tuner.note_batch(leaving.size())
            self._tune()
        self._window = self._tuner.window
        super()._fill(leaving)
        # The sampler may share a generator with the loop, so its draws must not follow the clock.
        while len(self._pending) < FURTHEST + (leaving is not None) and (task := self._draw()):
            self._unsent.append(task)

    def _submit(self, task: Task) -> None:
        self._submitted += 1
        super()._submit(task)

    def _wait(self, candidates: list[Task]) -> None:
        workers = self._workers
        workers.look(0)
        if any(task.outcome is not None for task in candidates):
            return
        if (idle := self._tuner.workers - workers.unfinished()) > 0 and self._unsent:
            for task in self._tasks():
                self._tuner.note_batch(task.size())
            self._tuner.note_idle_workers(idle)
            self._fill()
        began = perf_counter()
        workers.wait(candidates)
        self._starved += perf_counter() - began

    def _tune(self) -> None:
        tuner, workers, began = self._tuner, self._workers, self._period_began
        batches, now = self._submitted - workers.unfinished(), perf_counter()
        # At an epoch's end, the workers run out of batches.
        if now < self._next_look or not self._unsent:
            return
        if began is not None and batches - began.figures.batches < 2 * tuner.workers:
            return
        if len(pids := workers.ready()) != tuner.workers:
            self._period_began, self._next_look = None, now + _LOOK_FOR_WORKERS_EVERY
            if pids and workers.cannot_add():
                tuner.note_failed_start(len(pids))
                workers.resize(tuner.workers)
            return
        on_cores = sum(map(budget.seconds_on_cores, pids))
        totals = _Totals(
            pids, Period(batches, now, self._starved, sum(workers.seconds()), on_cores)
        )
        self._period_began, self._next_look = totals, now + _SHORTEST_PERIOD
        if began is not None and began.pids == pids:
            period = Period._make(a - b for a, b in zip(totals.figures, began.figures, strict=True))
            tuner.note_period(period, lambda: budget.private_bytes(pids[0]))
            workers.resize(tuner.workers)

    def report(self) -> LoaderReport:
        if self._final_report is not None:
            return self._final_report
        tuner = self._tuner
        chosen: Any = {"workers": tuner.workers, "prefetched": tuner.window, "limit": tuner.limit}
        return replace(super().report(), is_auto=True, **chosen)
