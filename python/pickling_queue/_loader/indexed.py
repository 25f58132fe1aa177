"""An epoch of an indexed dataset. A job has all that decides its batch, so any worker can do it."""

from __future__ import annotations

import itertools
import zlib
from array import array
from collections.abc import Iterator
from typing import Any

from .activity import NO_PLACE
from .epoch import Epoch, Terms
from .generators import Swapped
from .makers import Recipe, Remarks, describe, digest_of
from .report import Incident
from .task import Loss, Task

_END: Any = object()


class IndexedEpoch(Epoch):
    """`own` are the global generators' states that the sampler draws from, after a resume."""

    def __init__(self, terms: Terms, recipe: Recipe, sampler: Iterator[Any], own: Swapped) -> None:
        super().__init__(terms)
        self._sampler, self._own = sampler, own
        self._is_batched, self._has_peers = recipe.is_batched, recipe.rank[1] > 1
        self._loads_together = recipe.is_batched and bool(
            getattr(recipe.dataset, "__getitems__", None)
        )
        self._window = max(terms.workers * terms.prefetch, 1)
        #: How many batches have been drawn from the sampler, and a checksum of their indices.
        self._drawn = 0, 0
        #: Those of them that the loop has not had, by number.
        self._pending: dict[int, Task] = {}
        self._unsent: list[Task] = []
        self._last_indices: Any = None

    def progress(self) -> dict[str, Any]:
        drawn, checksum = self._drawn
        pending = [batch for batch in list(self._pending) if batch < drawn]
        return {"drawn": drawn, "checksum": checksum, "pending": pending}

    def batches_done(self) -> int:
        return self._drawn[0] - len(self._pending)

    def resume(self, progress: dict[str, Any], is_checked: bool) -> None:
        """Draws again what had been drawn, and keeps what the loop had not had."""
        pending = set(progress["pending"])
        with self._own:
            for batch, indices in enumerate(itertools.islice(self._sampler, progress["drawn"])):
                task = self._add(indices)
                if batch not in pending:
                    self._last_indices = self._pending.pop(batch).indices
                else:
                    self._unsent.append(task)
        self._own.drop_equal()
        drawn, checksum = self._drawn
        if drawn != progress["drawn"] or (is_checked and checksum != progress["checksum"]):
            raise ValueError(
                "the sampler does not give the batches that it gave when the state was saved; "
                "make it as it was made then, and if it is random, give it a generator of its own"
            )
        self._unsent.reverse()

    def _add(self, indices: Any) -> Task:
        if not self._is_batched:
            indices = [indices]
        elif type(indices) is list or isinstance(indices, Iterator):
            indices = list(indices)  # A batch sampler may fill the same list again.
        batch, checksum = self._drawn
        try:
            data: Any = array("q", indices)
        except (TypeError, OverflowError):
            data = str(digest_of(indices)).encode()
        task = self._pending[batch] = Task(batch, 0, indices)
        self._drawn = batch + 1, zlib.crc32(data, checksum)
        return task

    def _tasks(self) -> Iterator[Task]:
        return iter(self._pending.values())

    def _candidates(self) -> list[Task]:
        if self._terms.in_order or not self._terms.workers:
            return [*itertools.islice(self._pending.values(), 1)]
        return [*self._pending.values()]

    def _fill(self, leaving: Task | None = None) -> None:
        # It draws exactly when the stock loader would, since the sampler may share a generator.
        pending, unsent = self._pending, self._unsent
        while len(pending) - len(unsent) < self._window + (leaving is not None):
            if unsent:
                self._submit(unsent.pop())
                continue
            if self._own.states:
                with self._own:
                    indices = next(self._sampler, _END)
            else:
                indices = next(self._sampler, _END)
            if indices is _END:
                self._sampler = iter(())
                return
            self._submit(self._add(indices))

    def _submit(self, task: Task) -> None:
        task.outcome = None
        self._workers.submit(task, (task.batch, self._terms.seed, task.indices, task.probes))

    def _recover(self, task: Task, loss: Loss) -> None:
        tries, is_in_sample = task.count_death(loss.place), loss.place != NO_PLACE
        indices = list(task.indices)
        sample = indices[loss.place] if is_in_sample else None
        if tries <= self._terms.retries:
            self._retried.append(Incident(task.batch, None, sample, str(loss)))
        elif not is_in_sample and self._loads_together and not task.probes:
            self._retried.append(Incident(task.batch, None, None, str(loss)))
            task.probes = True
        elif is_in_sample and self._terms.skips:
            self._skipped.append(Incident(task.batch, None, sample, str(loss)))
            del indices[loss.place]
            task.indices, task.deaths = indices, None
            if not indices:
                task.outcome = None, Remarks(is_empty=True)
                return
        else:
            what = f"sample {sample}" if is_in_sample else describe(task.batch, indices)
            task.outcome = None, Remarks(error=loss.as_error(what, tries))
            return
        self._submit(task)

    def _read_remarks(self, task: Task, remarks: Remarks) -> None:
        if not (remarks.is_empty and self._has_peers):
            return
        # The other ranks will take this step, and would wait for this one for ever.
        others = (it.indices for it in self._tasks() if it is not task)
        indices = next(others, None) if self._last_indices is None else self._last_indices
        if indices is None or task.is_substitute:
            text = "has no good sample, and the other ranks need this one to take the step"
            remarks.error = RuntimeError(f"batch {task.batch} {text}")
            return
        task.indices, task.is_substitute, task.deaths = indices, True, None
        self._submit(task)

    def _mark_done(self, task: Task, remarks: Remarks | None) -> None:
        if remarks is None or not remarks.is_empty:
            self._last_indices = task.indices
        del self._pending[task.batch]
