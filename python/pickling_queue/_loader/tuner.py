"""Deciding how many workers `num_workers="auto"` has, and how far they are ahead of the loop.

It decides from figures alone. tuned.py measures those, and acts on what is decided.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from .budget import Budget

#: The most batches that are ever prefetched.
FURTHEST = 256

_FIRST_WORKERS = 4
#: The part of its time that the loop may wait with no more workers being added.
_LITTLE = 0.02
#: One step multiplies the workers by at most this.
_LARGEST_STEP = 4
#: Workers go once they have had to spare for this many seconds, in at least this many periods. So
#: one pause of the loop's, as for a checkpoint, costs none.
_SPARE_FOR, _SPARE_PERIODS = 2.0, 3
#: After more workers have brought no gain or have not started, the seconds until the next try.
_TRY_AGAIN_AFTER = 30.0


class Period(NamedTuple):
    """A time in which the same workers ran, and had batches to make. All but one are seconds."""

    batches: int
    seconds: float
    #: The loop's wait for a batch that was not made yet.
    waited: float
    #: Summed over the workers: making batches, and running or waiting for a core.
    busy: float
    on_cores: float


class Tuner:
    def __init__(self, most: int, prefetch_factor: int, budget: Budget) -> None:
        self._most, self._prefetch_factor, self._budget = int(most), prefetch_factor, budget
        self.workers = min(_FIRST_WORKERS, budget.cores, self._most)
        #: What has last kept it from adding workers while the loop waited, in words.
        self.limit: str | None = None
        self._ahead = self._largest_batch = 0
        #: The periods in a row that had workers to spare: their seconds, and how many were needed.
        self._spare: list[tuple[float, int]] = []
        #: The workers and their rate before a step beyond the cores, until that step is judged.
        self._before_step: tuple[int, float] | None = None
        self._seconds_to_hold = 0.0

    @property
    def window(self) -> int:
        """How many batches may be under way, or be waiting for the loop."""
        return min(max(self._ahead, self._prefetch_factor * self.workers), self._batches_that_fit())

    def note_batch(self, size: int) -> None:
        self._largest_batch = max(self._largest_batch, size)

    def note_idle_workers(self, count: int) -> None:
        """For workers that have nothing to do while the loop waits for a slow batch."""
        self._ahead = self.window + count

    def note_failed_start(self, running: int) -> None:
        self.workers, self._seconds_to_hold, self._before_step = running, _TRY_AGAIN_AFTER, None
        self.limit = "no more could be started"

    def note_period(self, period: Period, bytes_of_a_worker: Callable[[], int]) -> None:
        before, self._before_step = self._before_step, None
        rate, self._seconds_to_hold = period.batches / period.seconds, self._left_to_hold(period)
        if period.waited <= _LITTLE * period.seconds:
            self.limit = None
            self._give_up_spare(period)
            return
        self._spare.clear()
        # A disk or a server has a limit too. A step must bring a quarter of what it could.
        if before is not None and rate < before[1] * (3 + self.workers / before[0]) / 4:
            self.workers, self._seconds_to_hold = before[0], _TRY_AGAIN_AFTER
            self.limit = "more have brought no gain"
        elif not self._seconds_to_hold:
            workers = self._enough_within_limits(period, bytes_of_a_worker)
            if workers > max(self.workers, self._budget.cores):
                self._before_step = self.workers, rate
            self.workers = workers

    def _left_to_hold(self, period: Period) -> float:
        return max(self._seconds_to_hold - period.seconds, 0.0)

    def _batches_that_fit(self) -> int:
        return max(min(self._budget.for_batches // max(self._largest_batch, 1), FURTHEST), 1)

    def _enough_within_limits(self, period: Period, bytes_of_a_worker: Callable[[], int]) -> int:
        budget, own_time = self._budget, max(period.seconds - period.waited, 1e-9)
        enough = math.ceil(self.workers * min(period.seconds / own_time, _LARGEST_STEP))
        cores_of_one = max(period.on_cores / period.seconds / self.workers, 1e-3)
        by_cores = max(round(budget.cores / cores_of_one), budget.cores)
        limits = {"this rank's cores are busy": by_cores, "that is the most": self._most}
        # Finding a worker's memory takes milliseconds.
        if min(limits.values()) > self.workers:
            fit = min(budget.for_workers // max(bytes_of_a_worker(), 1), self._batches_that_fit())
            limits["they use this rank's part of the memory"] = max(fit, 1)
        why, most = min(limits.items(), key=lambda it: it[1])
        self.limit = why if most < enough else None
        return min(enough, most)

    def _give_up_spare(self, period: Period) -> None:
        needed = max(math.ceil(1.5 * period.busy / period.seconds), 1)
        self._spare = [*self._spare, (period.seconds, needed)] if needed < self.workers else []
        if len(self._spare) >= _SPARE_PERIODS and sum(it for it, _ in self._spare) >= _SPARE_FOR:
            # One period may have had more batches begin than end, or the reverse.
            seconds = sum(it for it, _ in self._spare)
            self.workers = math.ceil(sum(it * count for it, count in self._spare) / seconds - 1e-9)
            self._spare.clear()
