"""One batch that is under way, and what may come of it."""

from __future__ import annotations

from collections import Counter
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .._errors import WorkerDied
from .._processes.process import how_it_ended
from .activity import NO_JOB

if TYPE_CHECKING:
    from .makers import Reply
    from .staging import Loan


class TimedOut(TimeoutError, RuntimeError):
    """The stock loader raises a `RuntimeError`, and our executor a `TimeoutError`."""


@dataclass
class Loss:
    """A worker has died with the batch, or was killed for passing the `timeout`."""

    #: The place in the batch of the sample that it was loading.
    place: int
    death: WorkerDied
    timeout: float | None

    def __str__(self) -> str:
        if self.timeout is not None:
            return f"process {self.death.pid} timed out after {self.timeout:g} seconds"
        return f"process {self.death.pid} {how_it_ended(self.death.exitcode)}"

    def as_error(self, what: str, tries: int) -> Exception:
        text = f"{what} failed: {self} (try {tries} of {tries})"
        if self.timeout is not None:
            return TimedOut(f"DataLoader timed out: {text}")
        return WorkerDied(text, self.death.pid, self.death.exitcode)


class Task:
    #: The number of its latest job, and what has come of that.
    job = NO_JOB
    outcome: Reply | None = None
    #: The bytes of its reply that are in the arena, and that came around it.
    arena_bytes = file_bytes = 0
    #: The slot that its latest job may put tensors in.
    slot: Loan | None = None
    #: Its batch on the device, once that copy has begun.
    transfer: Future[Any] | None = None
    #: How many workers have died with it, by `Loss.place`.
    deaths: Counter[int] | None = None
    #: Whether its samples are to be tried one by one, to find which kills the workers.
    probes = False
    #: Whether its own samples were all bad, and it has another batch's.
    is_substitute = False

    def __init__(self, batch: int, shard: int = 0, indices: Any = None) -> None:
        self.batch, self.shard, self.indices = batch, shard, indices

    def count_death(self, place: int) -> int:
        self.deaths = self.deaths or Counter()
        self.deaths[place] += 1
        return self.deaths[place]
