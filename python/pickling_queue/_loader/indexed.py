"""An epoch of an indexed dataset. A job has all that decides its batch, so any worker can do it."""

from __future__ import annotations

import itertools
import struct
import zlib
from collections import deque
from collections.abc import Iterator
from typing import Any

from .._native import crc_of_integers
from .._workers.driver import Death
from .epoch import Epoch, EpochSettings
from .generators import Swapped
from .indices import copy_of, part_of
from .makers import BatchConfig, BatchStatus, describe, failure
from .report import Incident
from .seeds import EpochSeed
from .shard_reader import digest_of
from .task import Task, error_for

_END: Any = object()


def _crc_of(indices: Any, so_far: int) -> int:
    """Stored states have it. For a list of `int`s, `crc_of_integers` gives the same."""
    try:
        numbers = tuple(indices)
        data = struct.pack(f"{len(numbers)}q", *numbers)
    except (TypeError, struct.error):
        data = str(digest_of(indices)).encode()
    return zlib.crc32(data, so_far)


class IndexedEpoch(Epoch):
    """`own` are the generators' states that the sampler draws from, in place of the program's."""

    def __init__(
        self,
        settings: EpochSettings,
        config: BatchConfig,
        sampler: Iterator[Any],
        own: Swapped,
        seed: EpochSeed,
        passed_over: int,
    ) -> None:
        """A sampler may have `passed_over` the epoch's first batches, whose seeds go with them."""
        super().__init__(settings)
        self._sampler, self._own = sampler, own
        self._seed, self._passed_over = tuple(seed), passed_over
        self._is_batched, self._has_peers = config.is_batched, config.rank[1] > 1
        self._loads_together = config.is_batched and bool(
            getattr(config.dataset, "__getitems__", None)
        )
        self._window = max(settings.workers * settings.prefetch, 1)
        #: How many batches have been drawn from the sampler, and a checksum of their indices.
        self._drawn = 0, 0
        #: The drawn batches that the loop has not had, by number.
        self._pending: dict[int, Task] = {}
        self._unsent: deque[Task] = deque()
        self._last_indices: Any = None

    def progress(self) -> dict[str, Any]:
        drawn, checksum = self._drawn
        pending = [batch for batch in list(self._pending) if batch < drawn]
        return {"drawn": drawn, "checksum": checksum, "pending": pending}

    def _begin(self) -> None:
        if self._settings.workers:
            self._fill()

    def resume(self, progress: dict[str, Any], is_checked: bool) -> None:
        """Draws again what had been drawn, and keeps what the loop had not had."""
        pending = set(progress["pending"])
        with self._own:
            for batch, indices in enumerate(itertools.islice(self._sampler, progress["drawn"])):
                task = self._add(indices)
                if batch not in pending:
                    self._last_indices = self._pending.pop(batch).given
                else:
                    self._unsent.append(task)
        self._own.drop_equal()
        drawn, checksum = self._drawn
        if drawn != progress["drawn"] or (is_checked and checksum != progress["checksum"]):
            raise ValueError(
                "the sampler does not give the batches that it gave when the state was saved; "
                "make it as it was made then, and if it is random, give it a generator of its own"
            )

    def _add(self, indices: Any) -> Task:
        if not self._is_batched:
            indices = [indices]
        elif type(indices) is list or isinstance(indices, Iterator):
            indices = list(indices)  # A batch sampler may fill the same list again.
        batch, so_far = self._drawn
        if (crc := crc_of_integers(indices, so_far)) is None:
            indices, crc = copy_of(indices), _crc_of(indices, so_far)
        task = self._pending[batch] = Task(batch, 0, indices)
        self._drawn = batch + 1, crc
        return task

    def _tasks(self) -> Iterator[Task]:
        return iter(self._pending.values())

    def _candidates(self) -> list[Task]:
        if self._settings.in_order or not self._settings.workers:
            for first in self._pending.values():
                return [first]
        return [*self._pending.values()]

    def _fill(self, leaving: Task | None = None) -> None:
        # We draw exactly when the stock loader would, since the sampler may share a generator.
        unsent = self._unsent
        room = self._window + (leaving is not None) + len(unsent) - len(self._pending)
        while room > 0 and (task := unsent.popleft() if unsent else self._draw()):
            self._submit(task)
            room -= 1

    def _draw(self) -> Task | None:
        if self._own.states:
            with self._own:
                indices = next(self._sampler, _END)
        else:
            indices = next(self._sampler, _END)
        if indices is not _END:
            return self._add(indices)
        self._sampler = iter(())
        return None

    def _submit(self, task: Task) -> None:
        number = self._passed_over + task.batch
        self._workers.submit(task, (task.batch, self._seed, number, task.given, task.probes))

    def _on_death(self, task: Task, death: Death) -> None:
        indices, place = list(task.given), death.place
        incident = Incident(task.batch, None, None if place is None else indices[place], str(death))
        if not death.is_last:
            self._retried.append(incident)
        elif place is None and self._loads_together and not task.probes:
            self._retried.append(incident)
            task.probes = True
            self._submit(task)
        elif place is not None and self._settings.skips:
            self._skipped.append(incident)
            task.given = part_of(task.given, [it for it in range(len(indices)) if it != place])
            if len(task.given):
                self._submit(task)
            else:
                task.outcome = None, BatchStatus(is_empty=True), None
        else:
            what = describe(task.batch, indices) if place is None else f"sample {indices[place]}"
            task.outcome = failure(error_for(death, what))

    def _check(self, task: Task) -> None:
        assert task.outcome is not None
        if (status := task.outcome[1]) is None or not (status.is_empty and self._has_peers):
            return
        # The other ranks will take this step, and would wait for this one for ever.
        self._note_skipped(task, status)
        others = (it.given for it in self._tasks() if it is not task)
        indices = next(others, None) if self._last_indices is None else self._last_indices
        if indices is None or task.is_substitute:
            text = "has no good sample, and the other ranks need this one to take the step"
            status.error = RuntimeError(f"batch {task.batch} {text}")
            return
        task.given, task.is_substitute = indices, True
        self._submit(task)

    def _mark_done(self, task: Task) -> None:
        assert task.outcome is not None
        if (status := task.outcome[1]) is None or not status.is_empty:
            self._last_indices = task.given
            if task.is_substitute:
                self._note_repeated(task)
        del self._pending[task.batch]

    def _note_repeated(self, task: Task) -> None:
        cause = "all the batch's own samples were skipped, and the other ranks take this step"
        bad = [it.sample for it in self._skipped if it.batch == task.batch]
        given = (index for index in task.given if index not in bad)
        self._repeated += (Incident(task.batch, None, index, cause) for index in given)
